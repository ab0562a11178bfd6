"""From one row of logits to one token, on the host. The order of the steps is transformers'."""

import math

import numpy as np

from pipeline.engine_proc.sampling.adjustments import adjust, too_short
from pipeline.engine_proc.sampling.logits import Candidates, Floats, Sampler
from pipeline.engine_proc.sampling.rng import uniform
from pipeline.engine_proc.scheduling.request import Request
from pipeline.messages.requests import SamplingParams

GREEDY_BELOW = 1e-5
# Most draws need only the likely tokens, so those are sorted first. Relative to the likeliest.
LIKELY = 1e-4


def temperature_of(sampling: SamplingParams) -> float | None:
    """None if the best token always wins."""
    greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0
    return None if greedy else sampling.temperature


def uniform_of(request: Request, drafts: int = 0) -> float:
    return uniform(request.sampling.seed, len(request.tokens) + drafts)


def next_token(logits: Floats, request: Request, sample: Sampler | None = None) -> int | None:
    """Overwrites `logits`. Returns None if they give no distribution, as with a NaN."""
    adjust(logits, request)
    if (temperature := temperature_of(request.sampling)) and sample:
        [sampled] = sample([(logits, request.sampling, uniform_of(request))])
        return sampled if sampled >= 0 else None
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return None
    if not temperature:
        return best
    weights = np.exp((logits - logits[best]) / temperature)
    mass = float(weights.sum(dtype=np.float64))
    token = _sample(weights, LIKELY, mass, request)
    return _sample(weights, 0, mass, request) if token is None else token


def next_token_among(candidates: Candidates, request: Request) -> int | None:
    """The token that `next_token` would give, or None if that takes the whole row."""
    sampling, logits = request.sampling, candidates.logits
    if sampling.adjusts_logits or too_short(request):
        return None
    if not (temperature := temperature_of(sampling)):
        return int(candidates.ids[logits.argmax()])
    weights = np.exp((np.append(logits, candidates.floor) - logits.max()) / temperature)
    index = _sample(weights[:-1], float(weights[-1]), candidates.tempered_mass, request)
    return None if index is None else int(candidates.ids[index])


def _sample(weights: Floats, floor: float, mass: float, request: Request) -> int | None:
    """Walks one uniform number over the kept tokens, by falling weight and then by id.

    The best weight is 1, and `mass` is the sum over the vocabulary. Only weights above `floor` are
    sorted. Returns an index into `weights`, or None if the answer depends on the others.
    """
    sampling = request.sampling
    ranked = np.sort(weights[weights > floor])[::-1][: sampling.top_k or None]
    whole = floor == 0 or len(ranked) == sampling.top_k
    if not len(ranked) or (sampling.top_k and not whole):
        return None
    running = ranked.cumsum(dtype=np.float64)
    if whole:
        mass = running[-1]
    # Either filter may end past the sorted tokens, and then it does not shorten them.
    kept = int(running.searchsorted(sampling.top_p * mass)) + 1
    if sampling.min_p > floor:
        kept = min(kept, int(np.count_nonzero(ranked >= sampling.min_p)))
    if kept <= len(ranked):
        mass = running[kept - 1]
    elif sampling.top_p < 1 or sampling.min_p:
        return None
    rank = int(running.searchsorted(uniform_of(request) * mass, side="right"))
    if rank == len(ranked):
        return None
    equals = np.flatnonzero(weights == ranked[rank])
    return int(equals[rank - np.count_nonzero(ranked > ranked[rank])])
