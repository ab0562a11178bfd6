"""Spot notices, from a mock of the metadata service on loopback."""

import json
import math
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from pipeline.errors import StartupError
from pipeline.supervisor.spot import MARGIN_SECONDS, SpotWatcher
from tests.support.server import eventually, free_port

ACTION = "/latest/meta-data/spot/instance-action"
REBALANCE = "/latest/meta-data/events/recommendations/rebalance"


class Metadata(BaseHTTPRequestHandler):
    def do_PUT(self):
        valid = (
            self.path == "/latest/api/token"
            and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        )
        self.answer(*((200, self.server.token) if valid else (400, "")))

    def do_GET(self):
        known = self.headers["X-aws-ec2-metadata-token"] == self.server.token
        self.answer(*(self.server.items.get(self.path, (404, "")) if known else (401, "")))
        self.server.asked.append(self.path)

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as mock:
        mock.token, mock.items, mock.asked = "first", {}, []
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def notice(seconds):
    when = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return 200, json.dumps({"action": "terminate", "time": when})


def test_only_a_notice_sets_the_deadline(metadata, caplog, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    watcher = SpotWatcher(metadata.url, poll_seconds=0.005)
    metadata.items[REBALANCE] = 200, '{"noticeTime": "2030-01-01T00:00:00Z"}'
    watcher.start()
    try:
        for answer in [(404, ""), (500, notice(9)[1]), (429, ""), (200, "<html>"), (200, "{}")]:
            metadata.items[ACTION], metadata.asked = answer, []
            eventually(lambda: metadata.asked.count(ACTION) > 2)
            assert watcher.deadline == math.inf
        metadata.token, metadata.items[ACTION] = "second", notice(120)
        eventually(lambda: watcher.deadline < math.inf)
    finally:
        watcher.stop()
    assert watcher.deadline - time.monotonic() == pytest.approx(120 - MARGIN_SECONDS, abs=3)
    assert [caplog.text.count(each) for each in ("rebalance", "will retry")] == [1, 1]


@pytest.mark.slow
def test_a_notice_drains_the_server_by_its_deadline(launch, smollm, metadata):
    flags = ["--fake-step-ms", 20, "--spot-drain", "--spot-address", metadata.url]
    server = launch(smollm, "--device", "fake", *flags).ready()
    stream = server.client.completions.create(
        model=server.name, prompt="Hi", max_tokens=8000, stream=True
    )
    metadata.items[ACTION] = notice(MARGIN_SECONDS + 7)
    eventually(lambda: server.health() == "draining")
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert server.process.wait(20) == 0
    assert "EC2 will terminate this instance" in server.log


def test_a_notice_that_is_already_due_stops_a_starting_server(launch, smollm, metadata):
    metadata.items[ACTION] = notice(0)
    server = launch(smollm, "--device", "fake", "--spot-drain", "--spot-address", metadata.url)
    assert server.process.wait(20) == 0
    assert "EC2 will terminate this instance" in server.log


@pytest.mark.parametrize(
    "address", ["https://127.0.0.1", "http://", "127.0.0.1:x", "127.0.0.1/path"]
)
def test_an_address_that_cannot_work(address):
    with pytest.raises(StartupError, match="--spot-address"):
        SpotWatcher(address)
