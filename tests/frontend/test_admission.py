import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import Settings
from pipeline.errors import RequestError
from pipeline.frontend.admission import Admission
from pipeline.frontend.json_limits import MAX_DEPTH, check_shape
from pipeline.frontend.quota import Quota
from pipeline.frontend.stream import Stream


def test_the_queue_never_passes_its_bound_and_refuses_only_who_has_the_most():
    chance, admission = random.Random(0), Admission(Settings(model_dir="m", max_queue=5))
    waiting, running, refusals = {}, [], set()
    for _ in range(5000):
        name = chance.choice("aaaabc")
        before = [list(waiting.values()).count(each) for each in "abc"]
        was_full, loser = admission.waiting(2) == 5, None
        try:
            waiting[admission.enter(name, Stream(1, 1), 2)] = name
        except RequestError:
            loser = name
        for ticket in waiting.keys() - admission.tickets:
            loser = waiting.pop(ticket)
        assert bool(loser) == was_full
        if loser:
            assert before["abc".index(loser)] == max(before)
            refusals.add((name, loser))
        assert admission.waiting(2) == len(waiting) + len(running) - 2 <= 5
        if running and chance.random() < 0.6:
            admission.finish_choice(running[0])
            admission.leave(running.pop(0))
        if waiting and len(running) < 2:
            running.append(next(iter(waiting)))
            del waiting[running[-1]]
            admission.start_choice(running[-1])
    assert refusals >= {("a", "a"), ("b", "a")}


def test_a_quota_refills_evenly_up_to_a_minutes_worth_and_says_how_long_to_wait():
    now = 0
    quota = Quota(120, "tokens", lambda: now)
    quota.left -= 139
    with pytest.raises(RequestError, match="120 tokens a minute") as caught:
        quota.check()
    assert caught.value.headers == {"retry-after": "10"}
    now = 10
    quota.check()
    now = 1000
    quota.check()
    assert quota.left == 120


@given(st.lists(st.text('[]{}"\\x', max_size=6), max_size=4), st.sampled_from([0, 1]))
def test_brackets_in_strings_do_not_count_as_depth(texts, excess):
    value = texts
    for level in range(MAX_DEPTH - 1 + excess):
        value = [*texts, value] if level % 2 else {"".join(texts): value}
    if excess:
        with pytest.raises(RequestError, match="the limit is 128"):
            check_shape(json.dumps(value).encode(), "It")
    else:
        assert check_shape(json.dumps(value).encode(), "It") is None


def test_one_request_with_many_choices_does_not_shut_another_key_out():
    admission = Admission(Settings(model_dir="m", max_queue=5))
    admission.start_choice(admission.enter("heavy", Stream(1, 256), 2))
    assert admission.enter("light", Stream(1, 1), 2) in admission.tickets
    with pytest.raises(RequestError, match="queue is full"):
        admission.enter("heavy", Stream(1, 1), 2)
