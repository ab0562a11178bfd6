"""Preemption for fairness between tenants, and health probes."""

import random

import pytest

from pipeline.engine_proc.backends.fake.backend import FakeBackend
from pipeline.engine_proc.scheduling.request import Result
from pipeline.messages.requests import Abort
from tests.support.engine.harness import Driver, make_limits


def driver(**limits):
    return Driver(FakeBackend(make_limits(**limits), range(40)))


def step(engine, count=1):
    """Returns the requests that got a token."""
    before = {id: len(engine.tokens(id)) for id in engine.outputs}
    for _ in range(count):
        engine.step()
    return {id for id in engine.outputs if len(engine.tokens(id)) > before.get(id, 0)}


@pytest.mark.parametrize("in_flight", [1, 2])
def test_choices_that_share_a_prompt_are_not_preempted_for_its_blocks(in_flight):
    engine = driver(blocks=160, max_num_batched_tokens=2048, max_steps_in_flight=in_flight)
    choices = [f"a{n}" for n in range(8)]
    engine.submit_choices(choices, [1] * 1600, 100, "a")
    step(engine, 4)
    engine.submit("b", [2] * 1600, 1, "b")
    assert all(step(engine) == set(choices) for _ in range(90))
    assert not engine.engine.stats()["preemptions"]
    engine.finish()
    assert engine.tokens("b")


@pytest.mark.parametrize("seed", range(60))
def test_the_fewest_requests_are_preempted_that_make_room_and_otherwise_none(seed):
    """No request here allocates a block after its prompt, so the room is known from the prompts."""
    rng = random.Random(seed)
    per_page, stems = rng.choice([(1,), (1, 2)]), [rng.randint(0, 6) * 2 for _ in range(3)]
    heavy = [(rng.randrange(3), rng.randint(1, 3) * 2) for _ in range(rng.randint(1, 6))]

    def pages(requests):
        blocks = sum(stems[n] for n in {n for n, _ in requests}) + sum(
            suffix for _, suffix in requests
        )
        return sum(blocks // count for count in per_page)

    light = rng.randint(1, 8) * 2
    wanted, rows = pages([(0, light)]) - pages([(0, 0)]), len(heavy) + rng.randint(0, 1)
    size = max(pages(heavy) + rng.randint(0, 5), wanted)
    engine = driver(
        block_size=64,
        windows=(None,) * len(per_page),
        per_page=per_page,
        pages=size,
        max_num_seqs=rows,
        max_num_batched_tokens=2048,
        max_steps_in_flight=rng.choice([1, 2]),
    )
    for n, (stem, suffix) in enumerate(heavy):
        engine.submit(str(n), [stem] * stems[stem] * 64 + [9 + n] * (suffix * 64 - 60), 50, "heavy")
        step(engine, 2)
    engine.submit("light", [39] * (light * 64 - 60), 50, "light")
    step(engine, 3)

    kept = range(len(heavy), 0, -1)
    kept = next((n for n in kept if n < rows and pages(heavy[:n]) + wanted <= size), None)
    decoding = {str(n) for n in range(kept or len(heavy))} | ({"light"} if kept else set())
    assert engine.engine.stats()["preemptions"] == len(heavy) - (kept or len(heavy))
    assert step(engine) >= decoding
    assert ("light" in engine.outputs) == bool(kept)
    engine.finish()


def test_a_request_that_does_not_fit_keeps_no_preempted_one_waiting():
    engine = driver(blocks=20, max_num_seqs=3)
    for n in range(3):
        engine.submit(f"a{n}", [n] * (200 if n == 0 else 3), 40, "a")
    step(engine)
    engine.submit("short", [5], 3, "b")
    assert step(engine) == {"a0", "a1", "short"}
    engine.submit("huge", [6] * 300, 1, "c")
    engine.submit("new", [7], 1, "a")
    step(engine, 2)
    assert step(engine) == {"a0", "a1", "a2"}
    engine.engine.handle(Abort("a1"))
    assert step(engine, 5) == {"a0", "a2"}  # or a flood of new ones could starve the huge one
    engine.finish()
    assert engine.tokens("huge")


def test_the_room_that_a_preemption_makes_is_taken_even_while_a_prompt_fills_the_step():
    engine = driver(max_num_seqs=3, max_num_batched_tokens=16)
    for id, length in (("a0", 1), ("a1", 1000), ("a2", 1)):
        engine.submit(id, [int(id[1])] * length, 200, "a")
    step(engine, 2)
    engine.submit("b", [5] * 900, 1, "b")
    engine.finish()
    assert engine.engine.stats()["preemptions"] == 1


@pytest.mark.parametrize("scarce", [{}, {"max_num_seqs": 4}, {"blocks": 5}], ids=str)
@pytest.mark.parametrize("in_flight", [1, 2])
def test_probes_change_no_step_of_any_client_and_are_answered_at_once(scarce, in_flight):
    plain, probed = (driver(max_steps_in_flight=in_flight, **scarce) for _ in range(2))
    for engine in (plain, probed):
        for n in range(6):
            engine.submit(str(n), [n] * 5, 20, "ab"[n == 5])
    for n in range(20):
        probed.probe(f"probe {n}")
        assert step(probed) == step(plain)
        assert not n or [each.finish for each in probed.outputs[f"probe {n - 1}"]] == ["length"]
    for gauge in ("preemptions", "computed_tokens", "waiting", "running"):
        assert probed.engine.stats()[gauge] == plain.engine.stats()[gauge]


def test_a_probe_runs_on_an_idle_engine_and_gives_way_to_a_client():
    engine = driver(max_num_seqs=1, max_steps_in_flight=2)
    engine.probe("probe")
    engine.step()
    engine.submit("client", [1], 1)
    assert [step(engine), step(engine)] == [{"probe"}, {"client"}]
    assert not engine.engine.busy
    assert engine.engine.stats()["kv_blocks_used"] == 0


def test_a_step_that_fails_answers_no_probe():
    engine = driver()
    engine.backend._sample = lambda _: Result(failure="not_finite")
    engine.submit("client", [1], 5)
    engine.probe("probe")
    engine.finish()
    assert [each.finish for each in engine.outputs["probe"]] == ["not_finite"]
