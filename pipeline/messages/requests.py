"""Messages from a frontend to an engine."""

from typing import Literal

from msgspec import Raw, Struct

from pipeline.messages.base import Message, Reasoning, Record


class TokenRules(Struct, array_like=True, frozen=True, cache_hash=True):
    """What a model's generation_config.json bans or biases, for every request."""

    # A sequence biases or bans its last token wherever the others come just before.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()  # as the output's first token
    no_repeat_ngram_size: int = 0


class SamplingParams(Record, kw_only=True):
    """Checked, and with the defaults filled in."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # with the model's own, unless they are ignored
    logprobs: int | None = None  # score each token, with this many alternatives
    prompt_logprobs: bool = False
    named_ids: list[int] = []  # the alternatives to score, in place of the likeliest
    grammar: str | None = None  # llguidance's, and known to compile
    rules: TokenRules | None = None

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias or self.grammar or self.rules)


class Echo(Record):
    prompt: list[int]
    text: str | None  # as the client wrote it, unless it sent ids
    scored: bool


class Parsing(Record):
    """What to look for in a reply."""

    reasoning: Reasoning = "none"
    tools: list[str] = []
    must_call: bool = False
    parallel: bool = True
    formatted: bool = False  # any text is held to a constraint, and so has no call inside it
    # Each tool's JSON Schema, for the formats of calls that do not tell a string from other values.
    schemas: dict[str, str] = {}
    strict: bool = False  # a grammar holds the calls, so text that only resembles one is no call
    scored: bool = False  # the Deltas tell which tokens make up the answer's text


class TextOptions(Record):
    stop: list[str] = []
    min_tokens: int = 0
    continues_prompt: bool = True  # false where the output is a text of its own, as in a chat
    echo: Echo | None = None
    parsing: Parsing | None = None


class Sibling(Record):
    """Another choice for a Submit's prompt. It differs from the first in just these."""

    id: str
    seed: int
    output: list[int] = []


class Submit(Message):
    id: str
    prompt: list[int]
    sampling: SamplingParams
    text_options: Raw  # TextOptions, which the engine passes on without reading
    tenant: str = ""  # tenants share the engine evenly
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    output: list[int] = []  # what the client already has, if the request is being resumed
    siblings: list[Sibling] = []
    probe: bool = False  # a health check, for which no other request is preempted


class Abort(Message):
    id: str
    finish: Literal["abort", "timeout"] = "abort"
