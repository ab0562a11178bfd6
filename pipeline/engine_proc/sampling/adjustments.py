"""What a request's options do to its logits before a draw, as data that any device can apply."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine_proc.sampling.logits import Floats
from pipeline.engine_proc.sampling.token_counts import TokenCounts
from pipeline.engine_proc.sampling.token_rules import as_arrays, tables_for
from pipeline.engine_proc.scheduling.request import Request


class AdjustmentKind(IntEnum):
    """In transformers' order. Each adds its values, except that REPETITION's are factors."""

    SEQUENCE_BIAS, BIAS, REPETITION, FREQUENCY, BANS, MIN_TOKENS = range(6)


class LogitsAdjustment(NamedTuple):
    kind: AdjustmentKind
    ids: NDArray[np.intp]
    values: Floats


def adjustments_of(request: Request) -> list[LogitsAdjustment]:
    """Returns the adjustments for the request's next token: at most one of each kind, in order."""
    return [each for each in _adjustments(request) if len(each.ids)]


def _adjustments(request: Request) -> Iterator[LogitsAdjustment]:
    sampling, tokens = request.sampling, request.tokens
    rules = tables_for(sampling.rules) if sampling.rules else None
    if rules:
        yield LogitsAdjustment(AdjustmentKind.SEQUENCE_BIAS, *rules.biases(tokens))
    if sampling.logit_bias:
        yield LogitsAdjustment(AdjustmentKind.BIAS, *as_arrays(sampling.logit_bias))
    if (penalty := sampling.repetition_penalty) != 1:
        request.seen_counts = request.seen_counts or TokenCounts(0)
        seen, _ = request.seen_counts.update(tokens)
        yield LogitsAdjustment(
            AdjustmentKind.REPETITION, seen, np.full(len(seen), penalty, np.float32)
        )
    has_output = len(tokens) > request.prompt_length
    if has_output and (sampling.presence_penalty or sampling.frequency_penalty):
        request.output_counts = request.output_counts or TokenCounts(request.prompt_length)
        ids, counts = request.output_counts.update(tokens)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        yield LogitsAdjustment(AdjustmentKind.FREQUENCY, ids, -penalties.astype(np.float32))
    if rules:
        yield LogitsAdjustment(AdjustmentKind.BANS, *rules.bans(tokens, first=not has_output))
    if len(tokens) - request.prompt_length < sampling.min_tokens and sampling.stop_token_ids:
        stops = np.fromiter(sampling.stop_token_ids, np.intp)
        yield LogitsAdjustment(
            AdjustmentKind.MIN_TOKENS, stops, np.full(len(stops), -np.inf, np.float32)
        )
