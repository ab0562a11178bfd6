"""Logprobs, computed on the device so that no row of logits has to leave it."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from pipeline.engine_proc.backends.cuda import stream
from pipeline.engine_proc.sampling.logits import LOWEST_LOGPROB
from pipeline.messages.outputs import TokenLogprobs

ROWS_AT_ONCE = 32  # ranking takes several times a row's memory
Ids = list[int]


class GpuLogprobs:
    """Enqueued logprobs. Each row gets a number of top `alternatives`, or else its `named` ids."""

    def __init__(
        self, logits: Tensor, tokens: Tensor, alternatives: list[int], named: Sequence[Ids] = ()
    ) -> None:
        self._alternatives, self._named = alternatives, named or [[]] * len(logits)
        ids = tokens.long().clamp_min(0)[:, None]
        if max_count := min(max(alternatives), logits.shape[1]):
            best = [_top_ids(rows, max_count) for rows in torch.split(logits, ROWS_AT_ONCE)]
            ids = torch.cat([ids, torch.cat(best)], dim=1)
        self._first_named = ids.shape[1]
        if width := max(map(len, self._named)):
            padded = np.array([each + [0] * (width - len(each)) for each in self._named])
            ids = torch.cat([ids, stream.upload(padded)], dim=1)
        self._ids = stream.download(ids)
        self._logprobs = stream.download(logits.log_softmax(1).gather(1, ids))

    def read(self) -> list[TokenLogprobs | None]:
        """Returns each row's logprobs, or None if its logits are not finite."""
        results: list[TokenLogprobs | None] = []
        rows = self._ids.tolist(), self._logprobs.clamp_min(LOWEST_LOGPROB).tolist()
        for ids, logprobs, count, named in zip(*rows, self._alternatives, self._named, strict=True):
            first, end = 1, min(1 + count, self._first_named)
            if named:
                first, end = self._first_named, self._first_named + len(named)
            top = list(islice(zip(ids, logprobs, strict=True), first, end))
            finite = not math.isnan(logprobs[0])
            results.append(TokenLogprobs(ids[0], logprobs[0], top) if finite else None)
        return results


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """Returns the top ids. Ties go to the lowest id, as in greedy sampling but not torch.topk."""
    gaps = (logits.amax(1, keepdim=True) - logits).abs_().view(torch.int32)
    keys = gaps.long() << 32 | torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, largest=False).indices
