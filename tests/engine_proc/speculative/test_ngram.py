"""The n-gram proposer of draft tokens."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine_proc.speculative.ngram import NgramProposer


def propose(tokens, limit=99, proposer=None):
    return (proposer or NgramProposer()).propose(array("i", tokens), limit)


@given(st.lists(st.sampled_from([0, 1, 256, 65536, 1 << 24]), min_size=1, max_size=60))
def test_a_draft_is_what_followed_an_earlier_match(tokens):
    """These ids are each other's bytes, shifted, which must not pass for a match."""
    followers = {tokens[n] for n in range(3, len(tokens)) if tokens[n - 3 : n] == tokens[-3:]}
    draft = propose(tokens)
    assert draft[0] in followers if draft else not followers


def test_a_longer_match_gives_a_longer_draft_and_a_cycle_repeats():
    text = list(range(100, 140))
    assert [len(propose(text + text[:n])) for n in (2, 3, 6, 12)] == [0, 2, 5, 11]
    assert propose(text + text[:12], limit=4) == text[12:16]
    assert propose([1, 2, 3] * 9) == [1, 2, 3] * 3 + [1, 2]


def test_rejections_lengthen_the_match_needed_and_acceptances_shorten_it():
    proposer, tokens = NgramProposer(), [*range(20), 0, 1, 2]
    proposer.record(0)
    assert not propose(tokens, proposer=proposer)
    proposer.record(2)
    assert propose(tokens, proposer=proposer) == [3, 4]
