"""The host's work in a step is proportional to what the step adds. It is counted, not timed."""

from hashlib import blake2b

import msgspec
import pytest

from pipeline.engine_proc.backends.fake.backend import FakeBackend
from pipeline.engine_proc.backends.inputs import DeviceTables, make_inputs
from pipeline.engine_proc.cache import hashing
from pipeline.engine_proc.scheduling.request import Request
from pipeline.engine_proc.scheduling.scheduler import HOST_BUDGET
from pipeline.messages.requests import Choice, Generate, Prompt, SamplingParams, Submit
from tests.support.engine.harness import NO_TEXT, Driver, make_limits

LAYOUTS = pytest.mark.parametrize(("windows", "per_page"), [((None,), (1,)), ((40, None), (1, 2))])


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *arguments, **options):
        self.calls += 1
        return self.function(*arguments, **options)


@pytest.fixture
def hashes(monkeypatch):
    monkeypatch.setattr(hashing, "blake2b", counted := Counted(blake2b))
    return counted


def driver(backend=FakeBackend, blocks=2**15, **limits):
    defaults = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "max_model_len": 2**15}
    return Driver(backend(make_limits(blocks, **defaults | limits), range(40)))


def test_waiting_choices_hold_one_copy_of_their_prompt():
    choices = [Choice("a"), Choice("b", 1), Choice("resumed", 2, [9])]
    submit = Submit(choices, Prompt([1, 2]), Generate(SamplingParams(max_tokens=5)), NO_TEXT)
    first, second, resumed = Request.from_submit(submit)
    assert first.tokens is second.tokens
    assert (first.tokens.tolist(), resumed.tokens.tolist()) == ([1, 2], [1, 2, 9])


@LAYOUTS
def test_each_choice_gets_what_it_would_alone(windows, per_page):
    engine, ids = driver(blocks=64, windows=windows, per_page=per_page), list("abcde")
    engine.submit_choices(ids, range(55), 40)
    engine.finish()
    for seed, id in enumerate(ids):
        alone = driver(blocks=64, windows=windows).run(id, range(55), 40, seed=seed)
        assert (engine.tokens(id), engine.cached(id)) == (alone, 48 if seed else 0)
        history = [*range(55), *alone]
        engine.run(f"after {id}", history, 1)
        assert engine.cached(f"after {id}") == 80


def test_256_choices_hash_a_long_prompt_once_and_start_a_few_in_each_step(hashes):
    engine, ids = driver(), [str(n) for n in range(256)]
    engine.submit("decode", [1], 1000, "other")
    engine.submit_choices(ids, [2] * 32_000, 1)
    started = 0
    for steps in range(1, 100):
        engine.step()
        assert len(engine.tokens("decode")) == steps
        assert len(engine.outputs) - started <= HOST_BUDGET // 2000 + 2
        started = len(engine.outputs)
    assert all(map(engine.tokens, ids))
    assert hashes.calls < 2000 + 10


def test_a_burst_of_long_prompts_is_hashed_over_several_steps(hashes):
    engine = driver()
    engine.run("first", [2] * 32_000, 1)
    ids = [str(n) for n in range(20)]
    for id in ids:
        engine.submit(id, [2] * 32_000, 1)
    while engine.engine.busy:
        hashes.calls = 0
        engine.step()
        assert hashes.calls <= HOST_BUDGET + 20
    assert {engine.cached(id) for id in ids} == {32_000 - 16}


class TableCheckingBackend(FakeBackend):
    """Keeps the tables as a rank does, and checks them against the scheduler's."""

    def __init__(self, limits, choices):
        super().__init__(limits, choices)
        self.tables, self.message_sizes = DeviceTables(limits), []

    def forward(self, chunks):
        inputs = make_inputs(chunks, self.limits)
        self.message_sizes.append(len(msgspec.msgpack.encode(inputs)))
        self.tables.update(inputs)
        for chunk, row in zip(chunks, inputs.table_rows, strict=True):
            for n, table in enumerate(chunk.request.block_tables):
                first = self.limits.groups[n].first_block(chunk.start, self.limits.block_size)
                assert self.tables.blocks[n, row, first : len(table)].tobytes() == bytes(
                    table[first:]
                )
        super().forward(chunks)


@LAYOUTS
def test_a_decoding_step_sends_the_ranks_nothing_of_a_long_context(windows, per_page):
    engine = driver(TableCheckingBackend, windows=windows, per_page=per_page)
    engine.submit("long", [1] * 32_000, 100)
    for n in range(15):
        engine.submit(str(n), [n] * (1 + n), 100)
    engine.finish()
    assert max(engine.backend.message_sizes[-90:]) < 16 * 30


@LAYOUTS
@pytest.mark.parametrize("mode", [{"max_steps_in_flight": 2}, {"draft_rows": 12}], ids=str)
def test_the_ranks_tables_stay_right_as_rows_are_reused(windows, per_page, mode):
    limits = {"block_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 20}
    engine = driver(TableCheckingBackend, 30, windows=windows, per_page=per_page, **limits, **mode)
    for n in range(12):
        engine.submit(str(n), [n % 2] * (5 * n + 1), 50, "aab"[n % 3], seed=n)
    engine.finish()
    assert engine.engine.stats()["preemptions"]
    assert any(engine.cached(str(n)) for n in range(12))
