"""The token biases and bans that a model's generation_config.json sets."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pipeline.engine_proc.sampling.logits import Floats
from pipeline.messages.requests import TokenRules

# Finite, so that a grammar that allows only banned tokens gets the likeliest of them. Beside any
# other token, a banned one has the probability 0 at every temperature.
BAN = -1e5

Biases = tuple[NDArray[np.intp], Floats]  # distinct ids, and what to add to their logits


class SequenceBiases:
    """Each sequence biases its last token, wherever its other tokens come just before."""

    def __init__(self, biases: Iterable[tuple[tuple[int, ...], float]]) -> None:
        by_prefix = defaultdict[tuple[int, ...], dict[int, float]](dict)
        for ids, bias in biases:
            by_prefix[ids[:-1]][ids[-1]] = bias
        self._always = as_arrays(by_prefix.pop((), {}))
        self._after = {prefix: as_arrays(each) for prefix, each in by_prefix.items()}
        self._lengths = sorted(set(map(len, self._after)))

    def after(self, tokens: "array[int]") -> list[Biases]:
        """Returns the biases that apply to the token after these."""
        endings = (tuple(tokens[-length:]) for length in self._lengths if length <= len(tokens))
        return [self._always, *(self._after[each] for each in endings if each in self._after)]


class RuleTables:
    """TokenRules, arranged so that a step's cost does not grow with the sequences listed."""

    def __init__(self, rules: TokenRules) -> None:
        self._biases = SequenceBiases(rules.sequence_bias)
        self._bans = SequenceBiases((ids, BAN) for ids in rules.banned)
        self._first = as_arrays(dict.fromkeys(rules.banned_first, BAN))
        self._ngram_size = rules.no_repeat_ngram_size

    def biases(self, tokens: "array[int]") -> Biases:
        return _summed(self._biases.after(tokens))

    def bans(self, tokens: "array[int]", first: bool) -> Biases:
        """Returns the bans on the next token. `first` says that it is the first of the output."""
        found = self._bans.after(tokens)
        if first:
            found.append(self._first)
        if 0 < self._ngram_size <= len(tokens):
            ids = _repeating(np.array(tokens), self._ngram_size)
            found.append((ids, np.full(len(ids), BAN, np.float32)))
        return _summed(found)


tables_for = lru_cache(maxsize=1)(RuleTables)  # an engine serves one model


def as_arrays(biases: dict[int, float]) -> Biases:
    return np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float32)


def _summed(parts: list[Biases]) -> Biases:
    if len(parts) == 1:
        return parts[0]
    ids, places = np.unique(np.concatenate([ids for ids, _ in parts]), return_inverse=True)
    values = np.concatenate([values for _, values in parts])
    return ids, np.bincount(places, values).astype(np.float32)


def _repeating(tokens: NDArray[np.int32], size: int) -> NDArray[np.intp]:
    """Returns the tokens that would complete an n-gram of that size for a second time."""
    ends = np.arange(size - 1, len(tokens))
    for back in range(1, size):
        ends = ends[tokens[ends - back] == tokens[-back]]
    return np.unique(tokens[ends]).astype(np.intp)
