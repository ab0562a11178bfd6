import os
import pickle
import re
import tempfile
from contextlib import closing

import msgspec
import pytest

from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import ProcessFailed, ProcessReplaced
from pipeline.messages.inboxes import ToEngine
from pipeline.messages.requests import Abort
from tests.support.server import ROOT, eventually


@pytest.fixture
def pair():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Mailbox(folder, "sender", ToEngine)) as sender,
        closing(Mailbox(folder, "reader", ToEngine)) as reader,
    ):
        yield sender, reader


def receive(mailbox, count):
    received = []
    eventually(lambda: received.extend(mailbox.receive()) or len(received) >= count)
    return received


def test_a_reader_that_stalls_blocks_no_sender_and_loses_nothing(pair):
    sender, reader = pair
    messages = [Abort(f"{n:01000}") for n in range(10_000)]
    for message in messages:
        sender.send("reader", message)
    assert receive(reader, len(messages)) == messages


def test_malformed_frames_are_dropped(pair, caplog):
    sender, reader = pair
    frames = [b"", b"\xc1", b"\x92\xa5Abort\xa1\xff", pickle.dumps(Abort("x"))]
    frames += map(msgspec.msgpack.encode, (["Abort", 7], ProcessFailed("for", "another inbox")))
    for frame in frames:
        sender.connect("reader").send(frame)
    sender.send("reader", Abort("good"))
    assert receive(reader, 1) == [Abort("good")]
    assert caplog.text.count("malformed frame") == len(frames)


def test_messages_to_a_dead_process_are_dropped(pair):
    sender, reader = pair
    outbox = reader.connect("sender")
    sender.send("reader", ProcessReplaced("engine", "sender", "successor", {}))
    receive(reader, 1)
    reader.send("sender", Abort("lost"))
    sender.wait(0.2)
    assert outbox.closed
    assert list(sender.receive()) == []


def test_wait_returns_true_only_when_a_pipe_loses_its_reader(pair):
    sender, reader = pair
    read_end, write_end = os.pipe()
    assert not reader.wait(0.01, [write_end])
    sender.send("reader", Abort("x"))
    assert not reader.wait(600, [write_end])
    assert list(reader.receive()) == [Abort("x")]
    os.close(read_end)
    assert reader.wait(600, [write_end])
    os.close(write_end)


def test_nothing_is_pickled():
    sources = list((ROOT / "pipeline").rglob("*.py"))
    assert sources
    assert [s for s in sources if re.search(r"pickle|_pyobj|torch\.load", s.read_text())] == []
