"""One llguidance grammar for a whole reply: its reasoning, then its answer or its tool calls."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from pipeline.checkpoint.markup import LLAMA_CALL, Markup
from pipeline.checkpoint.matchers import Matchers
from pipeline.errors import RequestError
from pipeline.messages import Chat, Constraint, Reasoning, Tool
from pipeline.tokenizer_proc.schemas import Json, close_objects, keep_integers_exact

# No free whitespace, which a small model would write without end, and no approximations.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": False,  # or "\u0061" could repeat the key "a"
}
# Or llguidance would tokenize a literal itself, and make a control token of one that spells it.
NO_FORCING = '%llguidance {"no_forcing": true}'
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def build_grammar(
    matchers: Matchers,
    markup: Markup,
    constraint: Constraint | None,
    chat: Chat | None,
    reasoning: Reasoning,
) -> str:
    """Raises RequestError, naming the part at fault, unless it compiles."""
    parts: dict[tuple[str, str], Json] = {}  # by the field, and what to call it
    rules, choices = ["TEXT: /(?s:.*)/"], []
    if constraint:
        parts[constraint.field, f"`{constraint.field}`"] = _answer(constraint) | {"name": "answer"}
        choices.append("@answer")
    if chat and chat.tools:
        tools = [tool for tool in chat.tools if chat.named in (None, tool.name)]
        for number, tool in enumerate(tools):
            subject = f"The schema of {tool.name}"
            try:
                part = _json(_arguments(tool, held=tool.strict or chat.must_call))
            except ValueError as error:
                raise _unusable(subject, str(error), "tools") from None
            parts["tools", subject] = part | {"name": f"t{number}"}
        rules += _call_rules(markup, tools, chat.parallel and not chat.named)
        calls = f"{_literal(markup, markup.calls.opening)} calls"
        if LLAMA_CALL in markup.tokens and markup.family == "llama":
            calls = f"{_literal(markup, LLAMA_CALL)}? calls"
        if chat.must_call or constraint:
            choices = [calls] if chat.must_call else [*choices, calls]
        elif markup.calls.opening:
            rules.append(_text_until(markup, "preamble", markup.calls.opening))
            choices = ["TEXT", "preamble calls"]
        else:  # a call is bare JSON
            choices = [r"/\s*[^{\s](?s:.*)/", calls]
    thought = ""
    if markup.thinking and reasoning != "none":
        opening, closing = markup.thinking
        rules.append(_text_until(markup, "thought", closing))
        # Before an answer the gap is exact, since the answer may begin with newlines itself.
        gap = _literal(markup, markup.gap_after_thinking) if constraint else r"/\n\n?/?"
        thought = f"thought {gap}"
        if reasoning == "possible":
            thought = f"({_literal(markup, opening)} {thought})?"
    lark = "\n".join([NO_FORCING, f"start: {thought} ({' | '.join(choices)})", *rules])
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *parts.values()]})
    if problem := _error(matchers, grammar):
        for (field, subject), part in parts.items():
            if own := _error(matchers, json.dumps({"grammars": [part]})):
                raise _unusable(subject, own, field)
        raise _unusable("The constraint", problem, next(iter(parts))[0])
    return grammar


def _answer(constraint: Constraint) -> Json:
    source = constraint.source
    try:
        match constraint.kind:
            case "json":
                return _json(json.loads(source))
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(source, 'dw')}/"}
            case "choice":
                choices = " | ".join(map(_quoted, json.loads(source)))
                return {"lark_grammar": f"start: ONE\nONE: {choices}"}
            case "grammar":
                return {"lark_grammar": any_to_lark(source)}
    except Exception as error:  # the converter from GBNF raises nothing narrower
        raise _unusable(f"`{constraint.field}`", str(error), constraint.field) from None


def _json(schema: Json) -> Json:
    return {
        "json_schema": close_objects(keep_integers_exact(schema)) | {"x-guidance": JSON_OPTIONS}
    }


def _arguments(tool: Tool, held: bool) -> Json:
    if not held:
        return {"type": "object"}
    schema: Json = json.loads(tool.parameters)
    no_other_keys = schema.keys() <= {"type", "properties", "title", "required"}
    if schema.get("properties") == {} and no_other_keys and not schema.get("required"):
        return NO_ARGUMENTS
    return schema | {"type": "object"}


def _call_rules(markup: Markup, tools: list[Tool], parallel: bool) -> list[str]:
    """`calls` is what follows the first opening."""
    syntax = markup.calls

    def head(tool: Tool) -> str:
        text = syntax.head(tool.name)
        # A bare call begins as a JSON answer does. The lexer never goes back, so both must be
        # cut into the same pieces.
        pieces = [text] if syntax.opening else re.findall(r'"[^"]*"|[^"]+', text)
        return " ".join(_literal(markup, piece) for piece in pieces)

    named = " | ".join(f"{head(tool)} @t{number}" for number, tool in enumerate(tools))
    after = _literal(markup, syntax.after + syntax.closing)
    calls = "call"
    if parallel and syntax.separator is not None:
        again = syntax.separator + ("" if syntax.listed else syntax.opening)
        calls += f" ({_literal(markup, again)} call)*"
    return [
        f"call: ({named}) {after}",
        f'calls: "[" {calls} "]"' if syntax.listed else f"calls: {calls}",
    ]


def _text_until(markup: Markup, rule: str, marker: str) -> str:
    lazy = "" if marker in markup.tokens else "[lazy]"
    return f"{rule}{lazy}: TEXT {_literal(markup, marker)}"


def _literal(markup: Markup, text: str) -> str:
    parts = markup.split(text)
    return " ".join(f"<[{part}]>" if isinstance(part, int) else _quoted(part) for part in parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _error(matchers: Matchers, grammar: str) -> str:
    try:
        matcher = matchers.compile(grammar)
    except ValueError as error:
        return str(error)
    error_text = matcher.get_error().replace("NoExtensionBias", "nothing can satisfy it")
    return error_text or "; ".join(matcher.get_grammar_warnings())


def _unusable(subject: str, reason: str, field: str) -> RequestError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())[:300]
    return RequestError(f"{subject} is not valid, or not supported: {reason}", field)
