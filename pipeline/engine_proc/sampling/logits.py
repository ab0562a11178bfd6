"""A pass's logits as the host sees them: perhaps a summary at once, and whole rows on request."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.messages.outputs import TokenLogprobs
from pipeline.messages.requests import SamplingParams

Floats = NDArray[np.float32]

KernelInput = tuple[Floats, SamplingParams, float]  # with a uniform number
# From each to a token, or to -1.
Sampler = Callable[[Sequence[KernelInput]], list[int]]

LOWEST_LOGPROB = -9999.0  # OpenAI's floor; JSON has no infinity


class Candidates(NamedTuple):
    """Every token whose logit is above `floor`, by id. The masses count the best token as 1."""

    ids: NDArray[np.intp]
    logits: Floats
    floor: np.float32
    mass: float
    tempered_mass: float


class Logits:
    def __init__(
        self,
        fetch: Callable[[], Floats],
        summary: Floats | None = None,
        best: list[int] | None = None,
        sample: Sampler | None = None,
    ) -> None:
        """`summary` is what backends/graph.py computes: [ranks, rows, K logits, K ids, 2 sums].

        The CPU's kernels give each row's `best` token, or -1, and have a faster way to `draw`.
        """
        self.best = best
        self.sample = sample
        self._fetch = fetch
        self._summary = summary
        self._whole: Floats | None = None

    def whole(self, row: int) -> Floats:
        if self._whole is None:
            self._whole = self._fetch()
        logits: Floats = self._whole[row]
        return logits

    def candidates(self, row: int, temperature: float) -> Candidates | None:
        if self._summary is None or not np.isfinite(summary := self._summary[:, row]).all():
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

    def logprobs_of(self, row: int, token: int, named: Sequence[int]) -> TokenLogprobs | None:
        """With these tokens as the alternatives."""
        logits = self.whole(row)
        if not (score := self.logprobs(row, token, 0)):
            return None
        total = float(logits[token]) - score.logprob
        score.top = [(id, max(float(logits[id]) - total, LOWEST_LOGPROB)) for id in named]
        return score

    def logprobs(self, row: int, token: int, alternatives: int) -> TokenLogprobs | None:
        """None if the logits are not finite."""
        few = self.candidates(row, 1.0)
        if few and token in few.ids and len(few.ids) >= alternatives:
            ids, logits, mass = few.ids, few.logits, few.mass
        else:
            logits = self.whole(row)
            if not math.isfinite(logits.max()):
                return None
            ids = np.arange(len(logits))
            mass = float(np.exp(logits - logits.max()).sum(dtype=np.float64))
        total = float(logits.max()) + math.log(mass)

        def logprob(index: int) -> float:
            return max(float(logits[index]) - total, LOWEST_LOGPROB)

        top = [(int(ids[index]), logprob(index)) for index in _best(logits, alternatives)]
        return TokenLogprobs(token, logprob(int(ids.searchsorted(token))), top)


def _best(logits: Floats, count: int) -> list[int]:
    """Indices by falling logit. Of equal ones the first wins, as it does for a greedy draw."""
    if not (count := min(count, len(logits))):
        return []
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return list(contenders[np.argsort(-logits[contenders], kind="stable")[:count]])
