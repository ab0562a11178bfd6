"""Orders of events that real processes produce only by chance."""

import asyncio
import functools

import pytest

from pipeline.checkpoint.model import read_model
from pipeline.config import Settings
from pipeline.errors import RequestError
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.openai.requests import CompletionBody
from pipeline.frontend.stream import Event
from pipeline.messages import (
    Abort,
    Capacity,
    Delta,
    Deltas,
    Part,
    Replaced,
    Shutdown,
    Status,
    Tokenized,
)

SERVING = Status(capacity=Capacity(100, 4), tokenizers=["first", "second"], engine="engine")


def text(content):
    return [Part("text", content)] if content else []


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.fixture
def sent():
    return []


@pytest.fixture
def dispatcher(sentencepiece, sent):
    settings = Settings(model_dir="m")
    model = read_model(sentencepiece, "m", settings)
    made = Dispatcher("f", settings, model, lambda to, message: sent.append((to, message)))
    made.handle(SERVING)
    return made


async def complete(dispatcher, **body):
    async with dispatcher.generate(CompletionBody(**body).generation(), "key") as stream:
        return await stream.collect()


async def started(dispatcher, **body):
    task = asyncio.create_task(complete(dispatcher, **body))
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("answer_first", [False, True])
@in_a_loop
async def test_a_client_that_leaves_while_tokenizing_submits_nothing(
    dispatcher, sent, answer_first
):
    task = await started(dispatcher, prompt="text")
    steps = [task.cancel, lambda: dispatcher.handle(Tokenized("f/0", [[5]]))]
    for step in reversed(steps) if answer_first else steps:
        step()
    await asyncio.wait([task])
    assert [to for to, _ in sent] == ["first"]
    assert dispatcher.load() == {"requests": 0, "waiting": 0, "tokenizing": 0, "streams": 0}


@in_a_loop
async def test_a_busy_tokenizer_is_passed_over_and_shutdown_fails_who_waits(dispatcher, sent):
    tasks = [await started(dispatcher, prompt="text") for _ in range(2)]
    assert [to for to, _ in sent] == ["first", "second"]
    dispatcher.handle(Shutdown("Bye.", failed=False))
    errors = await asyncio.gather(*tasks, complete(dispatcher, prompt=[5]), return_exceptions=True)
    assert [(error.status, error.message) for error in errors] == [(503, "Bye.")] * 3


@in_a_loop
async def test_unread_text_is_merged_and_comes_before_an_error(dispatcher, sent):
    async with dispatcher.generate(CompletionBody(prompt=[5], n=2).generation(), "key") as stream:
        deltas = [
            Delta("f/0", 7, text("a"), 0),
            Delta("f/0", 8, text("b"), 0),
            Delta("f/1", None, text(""), 0, "not_finite"),
        ]
        dispatcher.handle(Deltas([*deltas, Delta("f/99", 9, text("stale"), 0)]))
        events = aiter(stream)
        assert await anext(events) == [Event(0, text("ab"), None, [])]
        with pytest.raises(RequestError, match="no usable probabilities"):
            await anext(events)
    assert sent[2:] == [("engine", Abort("f/1")), ("engine", Abort("f/0"))]


@in_a_loop
async def test_large_prompts_leave_one_tokenizer_free_and_move_when_theirs_dies(dispatcher, sent):
    tasks = [await started(dispatcher, prompt=each) for each in ("x" * 200_000,) * 2 + ("Hi",)]
    assert [to for to, _ in sent] == ["second", "second", "first"]
    dispatcher.handle(Replaced("tokenizer", "second", "third", {}))
    assert [(to, job.id) for to, job in sent[3:]] == [("first", "f/0"), ("first", "f/1")]
    assert dispatcher.state == "ok"
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    assert sent[-1] == ("first", Abort("f/0"))


@in_a_loop
async def test_a_timeout_ends_a_request_while_the_engine_is_down(dispatcher):
    task = await started(dispatcher, prompt=[5], timeout=0.01)
    dispatcher.handle(Deltas([Delta("f/0", 7, text("so far"), 0)]))
    dispatcher.handle(Replaced("engine", "engine", "next", {}))
    assert await task == [Event(0, text("so far"), "length", [])]


@in_a_loop
async def test_a_crash_that_names_no_request_is_still_traced_to_one(dispatcher, sent):
    bad, good = await started(dispatcher, prompt=[6]), await started(dispatcher, prompt=[5])
    for _ in range(4):
        assert not bad.done()
        dispatcher.handle(Replaced("engine", "engine", "engine", {}))
        dispatcher.handle(SERVING)
    dispatcher.handle(Deltas([Delta(sent[-1][1].id, 7, text("the control"), 0, "length")]))
    with pytest.raises(RequestError, match="Do not retry"):
        await bad
    dispatcher.handle(Deltas([Delta(sent[-1][1].id, 7, text("fine"), 0, "length")]))
    assert await good == [Event(0, text("fine"), "length", [])]


@pytest.mark.parametrize("body", [{"prompt": "text"}, {"prompt": [5]}], ids=["tokenizer", "engine"])
@in_a_loop
async def test_a_timeout_does_not_wait_for_a_stage_that_is_stuck(dispatcher, sent, body):
    assert await complete(dispatcher, **body, timeout=0.01) == [Event(0, text(""), "length", [])]
    assert sent[-1][1] == Abort("f/0")
    assert not any(dispatcher.load().values())


@in_a_loop
async def test_a_detokenizer_that_dies_idle_blames_nobody(dispatcher, sent):
    task = await started(dispatcher, prompt=[5])
    for _ in range(20):
        dispatcher.handle(Replaced("detokenizer", "old", "new", {}))
        dispatcher.handle(SERVING)
    dispatcher.handle(Deltas([Delta(sent[-1][1].id, 7, text("fine"), 0, "length")]))
    assert await task == [Event(0, text("fine"), "length", [])]
