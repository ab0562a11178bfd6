"""Draws on the device, with their penalties and masks, so the next step need not wait for them."""

import logging
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pipeline.engine_proc.backends.cuda import stream
from pipeline.engine_proc.backends.cuda.kernels.sample import sample
from pipeline.engine_proc.backends.cuda.logprobs import GpuLogprobs
from pipeline.engine_proc.sampling import adjustments
from pipeline.engine_proc.sampling.adjustments import AdjustmentKind, LogitsAdjustment
from pipeline.engine_proc.sampling.grammar import GrammarError
from pipeline.engine_proc.sampling.sampler import temperature_of, uniform_of
from pipeline.engine_proc.scheduling.request import Request, Result

log = logging.getLogger(__name__)


class SampleInput(NamedTuple):
    request: Request
    row: int
    drafts: int = 0  # those before this position, which are not yet among the request's tokens


class GpuSamples:
    """Making one enqueues the work. Each row's token also stays on the device, in `drawn`."""

    def __init__(self, logits: Tensor, sample_inputs: list[SampleInput], sampled: Tensor) -> None:
        self._rows = [sample_input.row for sample_input in sample_inputs]
        self._failures: dict[int, Result] = {}
        self._scored: list[int] = []
        self._edits: dict[AdjustmentKind, list[LogitsAdjustment]] = defaultdict(list)
        self._masks: dict[int, bytes] = {}
        samplings = []
        for request, row, _ in sample_inputs:
            if not request.wants_only_a_token and self._prepare(request, row, logits.shape[1]):
                self._scored.append(row)
                samplings.append(request)
        if samplings:
            scored = stream.upload(np.array(self._scored))
            unadjusted = logits[scored]
        self._adjust(logits)
        sample(
            logits, stream.upload(np.array(list(map(_numbers, sample_inputs)), np.float64)), sampled
        )
        self._tokens = stream.download(sampled[: len(logits)])
        if samplings:
            alternatives = [each.sampling.logprobs or 0 for each in samplings]
            named = [list(each.ids_to_score) for each in samplings]
            self._scores = GpuLogprobs(unadjusted, sampled[scored], alternatives, named)

    def read(self) -> dict[int, Result]:
        """By row."""
        tokens, not_finite = self._tokens.tolist(), Result(failure="not_finite")
        results = {
            row: Result(tokens[row]) if tokens[row] >= 0 else not_finite for row in self._rows
        }
        if self._scored:
            for row, score in zip(self._scored, self._scores.read(), strict=True):
                results[row] = replace(results[row], scores=[score]) if score else not_finite
        return results | self._failures

    def _prepare(self, request: Request, row: int, vocab_size: int) -> bool:
        """Returns whether to score the row. A bad index on the device would end every request."""
        sampling = request.sampling
        try:
            edits = list(adjustments.adjustments_of(request))
            if max([*request.ids_to_score, *(e.ids.max() for e in edits)], default=0) >= vocab_size:
                raise IndexError("a token id is past the vocabulary")
            if request.matcher:
                self._masks[row] = request.matcher.allowed(request.tokens)
        except GrammarError as error:
            self._failures[row] = Result(failure=error.failure)
        except Exception:
            log.exception("could not draw a token for request %s", request.id)
            self._failures[row] = Result(failure="error")
        else:
            for edit in edits:
                self._edits[edit.stage].append(edit._replace(ids=edit.ids + row * vocab_size))
            return sampling.logprobs is not None
        return False

    def _adjust(self, logits: Tensor) -> None:
        for stage, edits in sorted(self._edits.items()):
            ids = stream.upload(np.concatenate([edit.ids for edit in edits]))
            values = stream.upload(np.concatenate([edit.values for edit in edits]))
            old = logits.take(ids)
            if stage == AdjustmentKind.REPETITION:
                logits.put_(ids, torch.where(old < 0, old * values, old / values))
            else:
                logits.put_(ids, old + values)
        if self._masks:
            rows = stream.upload(np.array(list(self._masks)))
            masks = stream.upload(
                np.stack([np.frombuffer(m, np.uint8) for m in self._masks.values()])
            )
            bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
            logits.index_add_(0, rows, bits.flatten(1)[:, : logits.shape[1]].float().log_())


def _numbers(sample_input: SampleInput) -> tuple[float, ...]:
    request, row, drafts = sample_input
    if not (temperature := temperature_of(sampling := request.sampling)):
        return row, 0, 0, 0, 0, 0
    uniform = uniform_of(request, drafts)
    return row, temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform
