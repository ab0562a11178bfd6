"""A cleaner of temporary files removes the sockets of a real server."""

import shutil
import time

import pytest

from tests.support.checkpoints import write_tiny_llama
from tests.support.server import eventually, paused

BODY = {"prompt": "Hi", "max_tokens": 8}


@pytest.fixture
def temporary(tmp_path_factory):
    """The server's TMPDIR. Its path must be short, or the server would use /tmp."""
    folder = tmp_path_factory.mktemp("t")
    assert len(str(folder)) <= 60
    return folder


def test_losing_the_folder_before_a_request_or_a_restart_harms_nothing(
    launch, sentencepiece, temporary
):
    server = launch(sentencepiece, "--device", "fake", env={"TMPDIR": str(temporary)}).ready()
    [folder] = temporary.glob("pipeline-*")
    shutil.rmtree(temporary)
    text = server.text(**BODY)
    for role in ("detokenizer", "engine", "tokenizer"):
        shutil.rmtree(folder, ignore_errors=True)
        server.kill(role)
        assert server.text(**BODY) == text
    restarts = {each["role"]: each["restarts"] for each in server.get("/status")["processes"]}
    assert restarts == {"frontend": 0, "tokenizer": 1, "engine": 1, "detokenizer": 1}
    assert folder.stat().st_mode & 0o777 == 0o700
    assert "has been made again" in server.log

    shutil.rmtree(folder, ignore_errors=True)
    server.process.terminate()
    assert server.process.wait(20) == 0
    assert not folder.exists()


def test_ranks_start_while_the_folder_is_removed_again_and_again(
    launch, sentencepiece, temporary, tmp_path
):
    model = write_tiny_llama(tmp_path / "model", sentencepiece)
    server = launch(model, "--tensor-parallel-size", 2, env={"TMPDIR": str(temporary)})

    def clean_until_ready():
        for folder in temporary.glob("pipeline-*"):
            shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.5)
        return server.output or server.process.poll() is not None

    eventually(clean_until_ready, 180)
    assert server.ready().post("/v1/completions", **BODY)["usage"]["completion_tokens"]
    assert server.restarts("engine") == 0


def test_a_server_that_can_have_no_sockets_ends_with_the_cause(launch, sentencepiece, temporary):
    server = launch(sentencepiece, "--device", "fake", env={"TMPDIR": str(temporary)}).ready()
    with paused(server.process.pid):
        shutil.rmtree(temporary)
        temporary.write_text("a file in the folder's place")
    assert server.process.wait(20) == 1
    assert "cannot be made again: Not a directory" in server.log.splitlines()[-1]
