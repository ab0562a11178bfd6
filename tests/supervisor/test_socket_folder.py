import os
from contextlib import closing
from pathlib import Path

import pytest

from pipeline.errors import StageDiedError
from pipeline.ipc.transport import Mailbox
from pipeline.messages.inboxes import ToEngine
from pipeline.messages.requests import Abort
from pipeline.supervisor.socket_folder import SocketFolder
from tests.support.server import eventually


@pytest.fixture
def folder():
    folder = SocketFolder()
    yield folder
    folder.remove()


def open_mailbox(folder, name):
    return closing(Mailbox(folder.path, name, ToEngine))


def test_no_message_is_lost_when_the_folder_is_removed(folder):
    with open_mailbox(folder, "reader") as reader, open_mailbox(folder, "old") as old:
        old.send("reader", Abort("first"))
        assert eventually(lambda: list(reader.receive())) == [Abort("first")]
        folder.remove()
        with open_mailbox(folder, "new") as new:
            old.send("reader", Abort("connected"))
            new.send("reader", Abort("not yet connected"))
            reader.send("new", Abort("not yet bound"))
            assert eventually(lambda: list(reader.receive())) == [Abort("connected")]
            folder.restore()
            assert eventually(lambda: list(reader.receive())) == [Abort("not yet connected")]
            assert eventually(lambda: list(new.receive())) == [Abort("not yet bound")]
            old.send("reader", Abort("still connected"))
            assert eventually(lambda: list(reader.receive())) == [Abort("still connected")]


def test_no_socket_is_bound_in_a_folder_that_others_can_enter(folder):
    os.chmod(folder.path, 0o755)
    with open_mailbox(folder, "reader") as reader:
        assert os.listdir(folder.path) == []
        folder.restore()
        assert os.stat(folder.path).st_mode & 0o777 == 0o700
        eventually(lambda: list(reader.receive()) or reader.is_bound("reader"))


def test_a_symlink_that_replaces_the_folder_is_not_used(folder, tmp_path):
    folder.remove()
    Path(folder.path).symlink_to(tmp_path)
    try:
        with open_mailbox(folder, "reader"), pytest.raises(StageDiedError, match="was replaced"):
            folder.restore()
    finally:
        os.unlink(folder.path)
    assert list(tmp_path.iterdir()) == []


def test_another_users_folder_is_not_used(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with open_mailbox(folder, "reader"), pytest.raises(StageDiedError, match="was replaced"):
        folder.restore()
    assert os.listdir(folder.path) == []
