"""Messages from an engine to its detokenizer, and from there to the frontends."""

from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Raw

from pipeline.messages.base import (
    FinishReason,
    Message,
    PartKind,
    Record,
)

# Engine to detokenizer


class NewSequence(Record):
    id: str
    text_options: Raw
    output: list[int] = []


class TokenLogprobs(Record):
    """Log-probabilities from the model's own logits, before any bias, penalty or filter."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Output(Record, gc=False):
    """Every Submit ends in exactly one Output with a finish reason."""

    id: str
    token: int | None
    finish: FinishReason | None = None
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = (
        None  # of this token; the first Output has the prompt's before it
    )
    scheduled_at: float | None = None  # the first Output tells when the first step began


class StepOutput(Message):
    engine: str
    opened: list[NewSequence]
    outputs: list[Output]


# Detokenizer to frontend


class PieceLogprobs(Record):
    piece: bytes
    offset: int  # in characters, from the start of the reply's text
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[bytes, float]]


class Part(Record, gc=False):
    kind: PartKind
    text: str  # a call's is its name, and its arguments follow


def merge_parts(parts: list[Part]) -> list[Part]:
    merged: list[Part] = []
    for kind, group in groupby(parts, attrgetter("kind")):
        run = list(group)
        merged += run if kind == "call" else [Part(kind, "".join([part.text for part in run]))]
    return merged


class Delta(Record, gc=False):
    id: str
    token: int | None
    parts: list[Part]
    cached_tokens: int
    finish: FinishReason | None = None
    logprobs: list[PieceLogprobs] | None = None
    stop_string: str | None = None  # the one that ended it
    scheduled_at: float | None = None
    # The token is part of the reasoning: "open" if that goes on after it, "closed" if it ends it.
    # After "opening", the rest of its opening marker is to come, so it cannot be closed yet.
    reasoning: Literal["opening", "open", "closed"] | None = None
    # With `Parsing.logprobs`, the tokens now known to be in the answer's text: for each, the offset
    # of its score, and its bytes in that text.
    answer_tokens: list[tuple[int, bytes]] | None = None


class Deltas(Message):
    deltas: list[Delta]
