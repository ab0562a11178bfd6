"""Penalties, biases and bans on a request's logits, as data that any device can apply."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine_proc.sampling.logits import Floats
from pipeline.engine_proc.sampling.token_rules import Biases, as_arrays, tables_for
from pipeline.engine_proc.scheduling.request import Request


class AdjustmentKind(IntEnum):
    """The kinds, in the order that transformers applies them."""

    SEQUENCE_BIAS = auto()
    BIAS = auto()
    REPETITION = auto()
    FREQUENCY = auto()
    BANS = auto()
    MIN_TOKENS = auto()


class LogitsAdjustment(NamedTuple):
    """Values to add to the logits of distinct tokens. REPETITION's values are factors."""

    kind: AdjustmentKind
    ids: NDArray[np.intp]
    values: Floats


def adjustments_of(request: Request) -> list[LogitsAdjustment]:
    """Returns the adjustments for the request's next token: at most one of each kind, in order."""
    params, tokens = request.sampling, request.tokens
    num_output = len(tokens) - request.prompt_length
    found: dict[AdjustmentKind, Biases] = {}
    if params.rules:
        tables = tables_for(params.rules)
        found[AdjustmentKind.SEQUENCE_BIAS] = tables.biases(tokens)
        found[AdjustmentKind.BANS] = tables.bans(tokens, first=not num_output)
    if params.logit_bias:
        found[AdjustmentKind.BIAS] = as_arrays(params.logit_bias)
    if (penalty := params.repetition_penalty) != 1:
        ids, _ = request.seen_counts.update(tokens)
        found[AdjustmentKind.REPETITION] = ids, np.full(len(ids), penalty, np.float32)
    if num_output and (params.presence_penalty or params.frequency_penalty):
        ids, counts = request.output_counts.update(tokens)
        penalties = params.presence_penalty + params.frequency_penalty * counts
        found[AdjustmentKind.FREQUENCY] = ids, -penalties.astype(np.float32)
    if num_output < params.min_tokens:
        found[AdjustmentKind.MIN_TOKENS] = as_arrays(dict.fromkeys(params.stop_token_ids, -np.inf))
    return [LogitsAdjustment(kind, *found[kind]) for kind in sorted(found) if len(found[kind][0])]
