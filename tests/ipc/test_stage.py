import subprocess
import sys
import tempfile
import time
from contextlib import closing

import msgspec
import pytest

from pipeline import machine
from pipeline.config import Settings
from pipeline.ipc.stage import SUPERVISOR, ProcessArgs, Stage, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import ProcessFailed, Ready
from pipeline.messages.inboxes import ToEngine, ToSupervisor
from pipeline.messages.requests import Abort
from pipeline.planning.model_info import read_model
from tests.support.checkpoints import write_tiny_llama
from tests.support.server import ROOT, eventually

# A stage that changes a file of its model while it loads, if it is given one.
CHILD = """
import sys
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToEngine
from pipeline.ipc.stage import SUPERVISOR, run_child

def main(args, mailbox):
    for path in sys.argv[1:]:
        with open(path, "r+b") as file:
            file.write(b"!")
    mailbox.send(SUPERVISOR, Ready(args.name))
    sys.stdin.read()

run_child(ToEngine, main)
"""


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def first_message(sockets, model, role, *changed):
    args = ProcessArgs(role, "child", {}, sockets, Settings(), model, -1)
    with (
        closing(Mailbox(sockets, SUPERVISOR, ToSupervisor)) as mailbox,
        open(machine.shared_memory(0), "wb") as file,
    ):
        file.write(msgspec.json.encode(args))
        file.seek(0)
        options = {"stdin": subprocess.PIPE, "pass_fds": [file.fileno()], "process_group": 0}
        with subprocess.Popen(
            [sys.executable, "-c", CHILD, *changed], cwd=ROOT, **options
        ) as child:
            try:
                child.stdin.write(b"%d\n" % file.fileno())
                child.stdin.flush()
                [message] = eventually(lambda: list(mailbox.receive()))
            finally:
                child.kill()
    return message


@pytest.mark.parametrize(
    ("role", "file", "when"),
    [
        ("tokenizer", "tokenizer.json", "while loading"),
        ("detokenizer", "tokenizer.json", "before"),
        ("engine", "model.safetensors", "before"),
        ("rank", "model.safetensors", "while loading"),
        ("detokenizer", "model.safetensors", "unread"),
    ],
)
def test_a_stage_is_not_ready_on_changed_files(sockets, sentencepiece, tmp_path, role, file, when):
    folder = write_tiny_llama(tmp_path / "model", sentencepiece)
    model = read_model(folder, "m", Settings(device="cpu"))
    path = folder / file
    assert not path.is_symlink()
    if when == "before":
        path.write_bytes(b"!" + path.read_bytes()[1:])
    message = first_message(sockets, model, role, *([] if when == "before" else [path]))
    if when == "unread":
        assert message == Ready("child")
    else:
        assert isinstance(message, ProcessFailed)
        assert f"have changed since they were loaded: {file}" in message.cause


class DoneError(Exception):
    pass


@pytest.mark.parametrize(("seconds", "order"), [(0, "mwmwmw"), (600, "mmmw")])
def test_a_busy_stage_can_bound_its_intake_of_messages(sockets, seconds, order):
    events = []

    class Recorder(Stage):
        intake_seconds = seconds
        busy = property(lambda self: bool(events))

        def handle(self, message):
            events.append("m")
            time.sleep(0.001)
            return ()

        def work(self):
            events.append("w")
            if events.count("m") == 3:
                raise DoneError
            return ()

    with closing(Mailbox(sockets, "stage", ToEngine)) as mailbox:
        queued = iter([Abort("a"), Abort("b"), Abort("c")])
        mailbox.receive, mailbox.wait = lambda: queued, lambda _: False
        with pytest.raises(DoneError):
            serve(Recorder(), mailbox, "stage")
    assert "".join(events) == order
