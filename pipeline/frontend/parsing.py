"""JSON to a request body. Unknown fields pass; known ones that we would ignore are refused."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from pipeline.errors import RequestError
from pipeline.frontend.json_limits import check_shape

T = TypeVar("T")

# Options of any dialect or other server that change the answer and are not implemented, each
# with the values, beside null, that ask for nothing. A route that has one as a field is exempt.
NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "assets": (),
    "audio": (),
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "compaction": (),
    "container": (),
    "conversation": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "ebnf": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "mcp_servers": ([],),
    "min_new_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (False,),
    "parameters": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_sequences": ([],),
    "stream": (False,),
    "structural_tag": (),
    "structured_outputs": (),
    "suffix": ("",),
    "thread": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

# Raw, so that a huge value is refused without being built.
_NULL = msgspec.Raw(b"null")
_Extras = msgspec.defstruct("Extras", [(name, msgspec.Raw, _NULL) for name in NOT_IMPLEMENTED])


def decode(raw: bytes, shape: type[T], *, checked: bool = False) -> T:
    """`checked` says that an earlier call has held these bytes to the limits on JSON's shape."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise RequestError("The body is in UTF-16. JSON must be sent in UTF-8.")
    if not checked:
        check_shape(raw, "The body")
    try:
        return msgspec.json.decode(raw, type=shape)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None


def parse(raw: bytes, shape: type[T], *, checked: bool = False) -> T:
    body = decode(raw, shape, checked=checked)
    extras = msgspec.structs.asdict(decode(raw, _Extras, checked=True))
    for name, value in extras.items():
        if value == _NULL or hasattr(body, name):
            continue
        if not _asks_for_nothing(value, NOT_IMPLEMENTED[name]):
            raise RequestError(f"`{name}` is not supported.", name, code="unsupported_parameter")
    return body


def _asks_for_nothing(raw: msgspec.Raw, neutral: tuple[Any, ...]) -> bool:
    try:
        value = msgspec.json.decode(raw) if len(raw) < 200 else raw
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return value in neutral


def _invalid(message: str) -> RequestError:
    """msgspec says, for example, "Expected `int` >= 1 - at `$.max_tokens`"."""
    problem, found, path = message.rpartition(" - at `$")
    if not found:
        problem, path = message, ""
    field = path.removesuffix("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        field = f"{field}.{missing[1]}".removeprefix(".")
        return RequestError(f"`{field}` is required.", field)
    field = field.removeprefix(".")
    subject = f"`{field}`" if field else "The body"
    return RequestError(f"{subject} is not valid: {problem[:200]}.", field or None)
