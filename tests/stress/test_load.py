"""Many clients, and clients that misbehave, on the fake device."""

import asyncio
import http.client
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import aiohttp
import psutil
import pytest

from tests.support.server import COMPLETIONS, Launched, eventually, paused

LONG = {"prompt": "Hi", "max_tokens": 8000, "temperature": 0}


async def stream_all(server, bodies):
    """Returns each stream's text, or its status if that is not 200."""

    async def stream(body):
        body = {"temperature": 0, "stream": True} | body
        async with session.post(server.url + COMPLETIONS, json=body) as reply:
            raw = await reply.read()
        if reply.status != 200:
            return reply.status
        *events, done, _ = raw.split(b"\n\n")
        assert done == b"data: [DONE]"
        chunks = (json.loads(event[6:]) for event in events if event != b": keep-alive")
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*map(stream, bodies))


@pytest.fixture(scope="module")
def slow(smollm):
    """One request at a time, each of which would take minutes."""
    flags = ["--fake-step-ms", 30, "--max-num-seqs", 1, "--max-num-batched-tokens", 2]
    with Launched(smollm, "--device", "fake", *flags) as server:
        yield server.ready()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["tokenizing", "queued", "prefilling", "decoding"])
def test_a_disconnect_releases_everything(slow, phase, stream):
    body = {"prompt": [9] * 8000} if phase == "prefilling" else LONG
    with ExitStack() as others:
        if phase == "tokenizing":
            others.enter_context(paused(slow.pids()["tokenizer"]))
        if phase == "queued":
            others.enter_context(slow.open_socket(COMPLETIONS, **LONG))
            eventually(lambda: slow.load("engine", "running"))
        gauge = {"tokenizing": ("frontend", "tokenizing"), "queued": ("engine", "waiting")}.get(
            phase, ("engine", "running")
        )
        with slow.open_socket(COMPLETIONS, **body, stream=stream):
            eventually(lambda: slow.load(*gauge) == 1)
        if phase == "queued":
            eventually(lambda: slow.load(*gauge) == 0, 15)
    slow.assert_becomes_idle()
    assert slow.text(prompt="next", max_tokens=2)
    assert "Traceback" not in slow.log


def test_a_stop_string_ends_the_work_in_the_engine(slow):
    start = slow.text(prompt="Hi", max_tokens=3)
    assert slow.text(**LONG, stop=start[-2:]) == start[: start.index(start[-2:])]
    slow.assert_becomes_idle()


def test_a_long_stream_outlives_thousands_of_aborted_and_refused_requests(fake):
    body = {"prompt": "keep me", "max_tokens": 4000, "temperature": 0}
    kept = fake.client.completions.create(model=fake.name, stream=True, **body)
    for round in range(10):
        links = [fake.open_socket(COMPLETIONS, **LONG, stream=bool(n % 2)) for n in range(200)]
        time.sleep(0.01 * round)
        for link in links:
            link.close()
        bodies = [{"prompt": ["ok", " a" * 200], "max_tokens": 8000}, {"prompt": "short"}] * 100
        assert set(asyncio.run(stream_all(fake, bodies))) == {400, fake.text(prompt="short")}
    assert "".join(chunk.choices[0].text for chunk in kept) == fake.text(**body)
    fake.assert_becomes_idle()
    assert "Traceback" not in fake.log


def test_2000_streams_lose_nothing_to_a_paused_detokenizer_or_a_client_that_never_reads(fake):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    bodies = [{"prompt": f"stream {n % 20}", "max_tokens": 40} for n in range(2000)]
    expected = [fake.text(**body) for body in bodies[:20]] * 100
    engine = psutil.Process(fake.pids()["engine"])
    files = engine.num_fds()

    async def scenario():
        with paused(fake.pids()["detokenizer"]):
            streams = asyncio.create_task(stream_all(fake, bodies))
            await asyncio.to_thread(eventually, lambda: fake.load("frontend", "streams") > 2000)
            await asyncio.sleep(5)
            assert engine.num_fds() == files
        return await streams

    with fake.open_socket(COMPLETIONS, **LONG, n=16, stream=True):
        assert asyncio.run(scenario()) == expected
    fake.assert_becomes_idle()


def test_events_that_wait_to_share_a_write_are_not_overtaken_by_the_last_one(fake):
    bodies = [{"prompt": f"stream {n}", "max_tokens": 100 + n} for n in range(10)]
    assert asyncio.run(stream_all(fake, bodies * 20)) == [fake.text(**x) for x in bodies] * 20


def test_a_reader_that_falls_behind_gets_the_same_text_in_fewer_chunks(fake):
    body = {"prompt": "Hi", "max_tokens": 3000, "n": 32, "seed": 1, "temperature": 0}
    expected = [choice["text"] for choice in fake.post(COMPLETIONS, **body)["choices"]]
    fake.assert_becomes_idle()
    texts, chunks = [""] * 32, 0
    with fake.client.completions.with_streaming_response.create(
        model=fake.name, stream=True, **body
    ) as reply:
        eventually(lambda: fake.load("engine", "running"))
        eventually(lambda: not fake.load("engine", "running"), 60)  # with nothing read
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line[6:])["choices"]
                texts[choice["index"]] += choice["text"]
                chunks += 1
    assert texts == expected
    assert chunks < 32 * 3000 * 0.9


def test_huge_requests_are_refused_while_a_stream_and_health_go_on(fake):
    huge = [{"prompt": "hello " * 900_000}, {"prompt": [" word" * 5000] * 255 + [" a" * 9000]}]
    body = {"prompt": "beside", "max_tokens": 2000}
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(fake.both_ways, **body)
        refusals = [pool.submit(fake.request, "POST", COMPLETIONS, each) for each in huge]
        answered = 0
        while not all(refusal.done() for refusal in refusals):
            assert fake.get("/health") == {"status": "ok"}
            answered += bool(fake.text(prompt="Hi", max_tokens=1))
    assert [refusal.result()[0] for refusal in refusals] == [400, 400]
    assert answered > 20  # short prompts took turns with the list's 256
    assert neighbour.result()[0] == fake.text(**body)


def test_a_frontend_that_is_behind_still_sends_an_event_for_each_token(fake):
    frontend, body = fake.pids()["frontend"], {"prompt": "Hi", "max_tokens": 600, "temperature": 0}
    with (
        fake.open_socket(COMPLETIONS, **body, stream=True) as link,
        closing(http.client.HTTPResponse(link)) as reply,
    ):
        reply.begin()
        raw = b"".join(reply.readline() for _ in range(6))
        with paused(frontend):
            time.sleep(0.4)
        raw += reply.read()
    texts = [json.loads(each[6:])["choices"][0]["text"] for each in raw.split(b"\n\n")[:-2]]
    assert "".join(texts) == fake.text(**body)
    # Those that come before the first has been written are merged.
    assert len(texts) > 450
