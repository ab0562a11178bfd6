"""A forward pass's logits on the host, and the logprobs computed from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.messages.outputs import TokenLogprobs
from pipeline.messages.requests import SamplingParams

Floats = NDArray[np.float32]

KernelInput = tuple[Floats, SamplingParams, float]  # the last is the uniform number
Sampler = Callable[[Sequence[KernelInput]], list[int]]  # gives -1 for logits that are not finite

LOWEST_LOGPROB = -9999.0  # OpenAI's floor; JSON has no infinity


class Candidates(NamedTuple):
    """The tokens with logits above `floor`, by id. The masses are softmax sums, the best as 1."""

    ids: NDArray[np.intp]
    logits: Floats
    floor: np.float32
    mass: float
    tempered_mass: float


@dataclass(eq=False)
class Logits:
    """One pass's logits. Full rows are fetched only if the device's shortcuts are not enough."""

    fetch: Callable[[], Floats]
    summary: Floats | None = None  # from static/graph.py: [ranks, rows, K logits + K ids + 2 sums]
    best: list[int] | None = None  # from the CPU's kernels: each row's greedy token, or -1
    sample: Sampler | None = None  # the CPU's sampling kernel
    _whole: Floats | None = None

    def full_row(self, row: int) -> Floats:
        """Returns a full row of logits. The first call fetches every row."""
        if self._whole is None:
            self._whole = self.fetch()
        logits: Floats = self._whole[row]
        return logits

    def candidates(self, row: int, temperature: float) -> Candidates | None:
        """Returns a row's top tokens from the summary, or None if it has none to give."""
        if self.summary is None or not np.isfinite(summary := self.summary[:, row]).all():
            return None
        logits, ids = np.split(summary[:, :-2], 2, axis=1)
        # At or below a rank's last candidate, there may be tokens that did not make its list.
        floor = logits.min(axis=1).max()
        if not (certain := logits > floor).any():
            return None
        lags = logits.max(axis=1).astype(np.float64) - logits.max()
        mass, tempered = summary[:, -2] @ np.exp(lags), summary[:, -1] @ np.exp(lags / temperature)
        order = ids[certain].argsort()
        by_id = ids[certain][order].astype(np.intp), logits[certain][order]
        return Candidates(*by_id, floor, float(mass), float(tempered))

    def logprobs_for_ids(self, row: int, token: int, ids: Sequence[int]) -> TokenLogprobs | None:
        """Returns the token's logprob, with `ids` in place of the top tokens."""
        logits = self.full_row(row)
        if not (result := self.logprobs(row, token, 0)):
            return None
        total = float(logits[token]) - result.logprob
        result.top = [(id, max(float(logits[id]) - total, LOWEST_LOGPROB)) for id in ids]
        return result

    def logprobs(self, row: int, token: int, alternatives: int) -> TokenLogprobs | None:
        """Returns the token's logprob and the top ones, or None if the logits are not finite."""
        known = self.candidates(row, 1.0)
        if known and token in known.ids and len(known.ids) >= alternatives:
            ids, logits, mass = known.ids, known.logits, known.mass
        else:
            logits = self.full_row(row)
            if not math.isfinite(logits.max()):
                return None
            ids = np.arange(len(logits))
            mass = float(np.exp(logits - logits.max()).sum(dtype=np.float64))
        total = float(logits.max()) + math.log(mass)

        def logprob(index: int) -> float:
            return max(float(logits[index]) - total, LOWEST_LOGPROB)

        top = [(int(ids[index]), logprob(index)) for index in _top_indices(logits, alternatives)]
        return TokenLogprobs(token, logprob(int(ids.searchsorted(token))), top)


def _top_indices(logits: Floats, count: int) -> list[int]:
    """Returns indices by falling logit. The first wins a tie, as in greedy sampling."""
    if not (count := min(count, len(logits))):
        return []
    top = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return list(top[np.argsort(-logits[top], kind="stable")[:count]])
