import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from pipeline.frontend.http import writes as module
from pipeline.frontend.http.sse import ReplyChannel, send_events
from pipeline.frontend.requests.stream import Stream


class Client:
    def __init__(self):
        self.chunks = []

    def is_closing(self):
        return False

    def write(self, data):
        size, chunk, _ = data.split(b"\r\n")
        assert int(size, 16) == len(chunk)
        self.chunks.append(chunk)


@pytest.fixture
def run_steps(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)

    def run(writes, clients, seconds, pieces):
        for piece in pieces:
            clock.now += seconds
            for client in clients:
                writes.pieces[client].append(piece.encode())
            writes.flush_soon()

    return run


@pytest.mark.parametrize(
    ("streams", "step_seconds", "at_once", "later"),
    [
        (1, 0.0001, "a b c d", ""),
        (2000, 0.011, "a b c d", ""),
        (256, 0.006, "a bc", "d"),
        (256, 0.001, "a", "bcd"),
    ],
)
def test_only_many_fast_streams_share_writes_and_nothing_is_left_waiting(
    run_steps, streams, step_seconds, at_once, later
):
    async def scenario():
        clients = [Client() for _ in range(streams)]
        run_steps(module.WriteBatcher(), clients, step_seconds, "abcd")
        assert all(client.chunks == at_once.encode().split() for client in clients)
        await asyncio.sleep(2 * module.MAX_DELAY_SECONDS)
        assert all(client.chunks == f"{at_once} {later}".encode().split() for client in clients)

    asyncio.run(scenario())


def test_one_client_is_flushed_without_the_others(run_steps):
    async def scenario():
        writes, clients = module.WriteBatcher(), [Client() for _ in range(256)]
        run_steps(writes, clients, 0.001, "ab")
        writes.flush(clients[0])
        assert [client.chunks for client in clients[:2]] == [[b"a", b"b"], [b"a"]]
        await asyncio.sleep(2 * module.MAX_DELAY_SECONDS)
        assert all(client.chunks == [b"a", b"b"] for client in clients)

    asyncio.run(scenario())


def test_events_sent_through_asgi_come_after_the_buffered_ones():
    writes, client = module.WriteBatcher(), Client()

    async def send(message):
        client.chunks.append(message.get("body", b"framing"))

    async def events():
        writes.pieces[client].append(b"a")
        yield b"b"
        writes.pieces[client].append(b"c")

    asyncio.run(
        send_events(ReplyChannel(send, None, partial(writes.flush, client)), Stream(1, 1), events())
    )
    assert client.chunks == [b"framing", b"a", b"b", b"c", b"framing"]
