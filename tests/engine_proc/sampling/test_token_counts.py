"""The token counts behind the penalties."""

from array import array
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine_proc.sampling.token_counts import TokenCounts
from tests.support.engine.harness import cpu_driver
from tests.support.oracle import oracle_logprobs

token_lists = st.lists(st.integers(0, 9), max_size=4)


class CountingArray(array):
    """Counts the tokens that are read from it."""

    read = 0

    def __getitem__(self, index):
        self.read += len(part := super().__getitem__(index))
        return part


@given(prompt=token_lists, steps=st.lists(st.tuples(token_lists, token_lists, st.booleans())))
def test_counts_are_right_whether_or_not_drafts_are_committed(prompt, steps):
    tokens, counts = array("i", prompt), TokenCounts(len(prompt))

    def check():
        ids, found = counts.update(tokens)
        assert list(zip(ids, found, strict=True)) == sorted(Counter(tokens[len(prompt) :]).items())

    for output, drafts, committed in steps:
        check()
        tokens.extend(output)
        length = len(tokens)
        for draft in drafts:
            tokens.append(draft)
            check()
        if not committed:
            del tokens[length:]


def test_a_step_reads_only_what_it_added():
    tokens, counts = CountingArray("i", range(8000)), TokenCounts(0)
    for token in range(7990, 8010):
        tokens.append(token)
        counts.update(tokens)
    assert tokens.read == len(tokens)


def test_penalties_stay_right_through_drafts_preemption_and_resuming(gemma):
    """The bias leaves few tokens, so they repeat."""
    (folder, oracle), prompt, bias = gemma, [5, 6, 7] * 9, dict.fromkeys([5, 6, 7, 8], 60)
    options = {"logit_bias": bias, "frequency_penalty": 0.2, "presence_penalty": 1.5}
    driver = cpu_driver(folder, blocks=8, draft_rows=8, max_model_len=128)
    for name in "abc":
        driver.submit(name, prompt, 60, tenant=name, **options)
    driver.finish()
    stats, output = driver.engine.stats(), driver.tokens("a")
    assert stats["preemptions"]
    assert 0 < stats["accepted_draft_tokens"] < stats["draft_tokens"]
    assert output == driver.tokens("b") == driver.tokens("c")
    assert driver.run("resumed", prompt, 60, output=output[:25], **options) == output[25:]
    for position, row in enumerate(oracle_logprobs(oracle, prompt, output)):
        counts = Counter(output[:position])
        penalized = {
            token: row[token] - 0.2 * counts[token] - 1.5 * (token in counts) for token in bias
        }
        assert output[position] == max(penalized, key=penalized.get)
