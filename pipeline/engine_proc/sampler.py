"""From one row of logits to one token, on the host. The order of the steps is transformers'."""

import math

import numpy as np

from pipeline.engine_proc.logits import Candidates, Draw, Floats
from pipeline.engine_proc.noise import uniform
from pipeline.engine_proc.request import Request
from pipeline.messages import Sampling

GREEDY_BELOW = 1e-5
# Most draws need only the likely tokens, so those are sorted first. Relative to the likeliest.
LIKELY = 1e-4
# What to add to eight logits, for each byte of a grammar's mask.
_BANS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def temperature_of(sampling: Sampling) -> float | None:
    """None if the best token always wins."""
    greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0
    return None if greedy else sampling.temperature


def chance_of(request: Request) -> float:
    return uniform(request.sampling.seed, len(request.tokens))


def next_token(logits: Floats, request: Request, draw: Draw | None = None) -> int | None:
    """Overwrites `logits`. Returns None if they give no distribution, as with a NaN."""
    adjust(logits, request)
    if (temperature := temperature_of(request.sampling)) and draw:
        [drawn] = draw([(logits, request.sampling, chance_of(request))])
        return drawn if drawn >= 0 else None
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return None
    if not temperature:
        return best
    weights = np.exp((logits - logits[best]) / temperature)
    mass = float(weights.sum(dtype=np.float64))
    token = _draw(weights, LIKELY, mass, request)
    return _draw(weights, 0, mass, request) if token is None else token


def next_token_among(candidates: Candidates, request: Request) -> int | None:
    """The token that `next_token` would give, or None if that takes the whole row."""
    sampling, logits = request.sampling, candidates.logits
    if sampling.adjusts_logits or _too_short(request):
        return None
    if not (temperature := temperature_of(sampling)):
        return int(candidates.ids[logits.argmax()])
    weights = np.exp((np.append(logits, candidates.floor) - logits.max()) / temperature)
    index = _draw(weights[:-1], float(weights[-1]), candidates.tempered_mass, request)
    return None if index is None else int(candidates.ids[index])


def adjust(logits: Floats, request: Request) -> None:
    """Applies the bias, the penalties, min_tokens and the grammar."""
    sampling = request.sampling
    if bias := sampling.logit_bias:
        logits[np.fromiter(bias, np.intp)] += np.fromiter(bias.values(), np.float32)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(request.tokens)
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        output, counts = np.unique(request.tokens[request.prompt_length :], return_counts=True)
        logits[output] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if _too_short(request):
        logits[list(sampling.stop_token_ids)] = -np.inf
    if request.guide:
        bits = np.frombuffer(request.guide.allowed(request.tokens), np.uint8)
        logits += _BANS.take(bits, axis=0).ravel()[: len(logits)]


def _too_short(request: Request) -> bool:
    return len(request.tokens) - request.prompt_length < request.sampling.min_tokens


def _draw(weights: Floats, floor: float, mass: float, request: Request) -> int | None:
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
    rank = int(running.searchsorted(chance_of(request) * mass, side="right"))
    if rank == len(ranked):
        return None
    equals = np.flatnonzero(weights == ranked[rank])
    return int(equals[rank - np.count_nonzero(ranked > ranked[rank])])
