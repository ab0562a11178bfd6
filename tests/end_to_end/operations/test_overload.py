"""The queue's bound, timeouts, and clients that are slow."""

import json
import select
import socket
import time
from contextlib import ExitStack

import pytest

from tests.support.marks import slow
from tests.support.server import COMPLETIONS, HI, Launched, eventually, read_reply, strict_json

LONG = {"prompt": "Hi", "max_tokens": 8000, "temperature": 0}


@pytest.fixture(scope="module")
def small_queue(smollm):
    flags = ["--fake-step-ms", 10, "--max-num-seqs", 2, "--max-queue", 3]
    with Launched(smollm, "--device", "fake", *flags, "--api-key", "heavy", "light") as server:
        yield server.ready("light")


@pytest.fixture(scope="module")
def short_timeouts(smollm):
    flags = ["--client-timeout", 1, "--request-timeout", 4, "--fake-step-ms", 1]
    with Launched(smollm, "--device", "fake", *flags) as server:
        yield server.ready()
        assert server.log == ""


def refusal(link):
    status, _, raw = read_reply(link)
    return status, strict_json(raw)["error"]["message"]


@pytest.mark.parametrize("stream", [False, slow(True)])
def test_a_full_queue_refuses_the_key_with_the_most_requests_and_serves_the_other(
    small_queue, stream
):
    with ExitStack() as links:
        flood = []
        for count in range(1, 6):
            flood.append(
                links.enter_context(
                    small_queue.open_socket(COMPLETIONS, "heavy", **LONG, stream=stream)
                )
            )
            eventually(lambda count=count: small_queue.load("frontend", "streams") == count)
        status, headers, raw = small_queue.exchange("POST", COMPLETIONS, LONG, "heavy")
        assert (status, headers["retry-after"]) == (429, "1")
        assert "the limit is 3" in strict_json(raw)["error"]["message"]
        assert small_queue.health() == small_queue.health("/health_generate") == "ok"

        assert small_queue.text(prompt="light")
        status, headers, _ = read_reply(flood[-1])
        assert (status, headers["retry-after"]) == (429, "1")
        assert select.select(flood[2:4], [], [], 0)[0] == []  # they keep their places
    small_queue.assert_becomes_idle()


def test_a_timeout_ends_a_generation_with_its_text_so_far(small_queue, fake):
    whole = fake.text(prompt="Hi", max_tokens=200)
    never_matches = whole[:1000] + "!"  # so all of the text is being held back
    reply = small_queue.post(COMPLETIONS, **LONG, timeout=0.4, stop=never_matches)
    [choice], tokens = reply["choices"], reply["usage"]["completion_tokens"]
    assert (choice["text"], choice["finish_reason"]) == (
        fake.text(prompt="Hi", max_tokens=tokens),
        "timeout",
    )

    *_, last = small_queue.chunks(COMPLETIONS, **LONG, timeout=0.3)
    assert last["choices"][0]["finish_reason"] == "timeout"
    response = small_queue.post("/v1/responses", input="Hi", timeout=0.3)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "timeout"},
    )
    message = small_queue.post("/v1/messages", messages=HI, max_tokens=4000, timeout=0.3)
    assert message["stop_reason"] == "timeout"
    with small_queue.open_socket(COMPLETIONS, **LONG, n=2):
        eventually(lambda: small_queue.load("engine", "running") == 2)
        status, raw = small_queue.request("POST", COMPLETIONS, LONG | {"timeout": 0.1})
    assert (status, strict_json(raw)["error"]["code"]) == (504, "timeout")
    small_queue.assert_becomes_idle()


@pytest.mark.slow
def test_a_request_cannot_outlast_the_servers_timeout_and_waiting_is_not_slowness(short_timeouts):
    reply = short_timeouts.post(COMPLETIONS, **LONG, timeout=1000)
    assert reply["choices"][0]["finish_reason"] == "timeout"
    assert 0 < reply["usage"]["completion_tokens"] < 8000


def test_clients_that_send_slowly_are_cut_off_and_hold_up_nobody(short_timeouts):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
    starts = [b"", head + b"X-Slow: ", head + b"Content-Length: 9999\r\n\r\n{"]
    with ExitStack() as stack:
        silent, *trickling = links = [stack.enter_context(short_timeouts.connect()) for _ in starts]
        for link, start in zip(links, starts, strict=True):
            link.sendall(start)
        for _ in range(4):
            assert short_timeouts.text(prompt="Hi")
            time.sleep(0.1)
            for link in trickling:
                link.sendall(b" ")
        assert silent.recv(1) == b""
        for link in trickling:
            assert refusal(link) == (408, "The request did not arrive within the limit of 1 s.")


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cut_off_and_its_work_released(smollm, launch):
    server = launch(smollm, "--device", "fake", "--client-timeout", 1, "--fake-step-ms", 20).ready()
    with server.open_socket(
        COMPLETIONS, prompt=" word" * 5000, max_tokens=3000, n=256, echo=True, stream=True
    ) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        eventually(lambda: server.load("engine", "running"))
        server.assert_becomes_idle()


@pytest.mark.parametrize("where", ["url", "header", "many headers", "trailer"])
def test_headers_have_a_limit(short_timeouts, where):
    head = b"POST /v1/completions HTTP/1.1\r\n"
    start, filler = {
        "url": (b"GET /", b"a"),
        "header": (head + b"X: ", b"a"),
        "many headers": (head, b"X: a\r\n"),
        "trailer": (head + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"X: a\r\n"),
    }[where]
    with short_timeouts.connect() as link:
        if where == "trailer":
            link.sendall(start)
            time.sleep(0.1)
            start = b""
        link.sendall((start + filler * 65536)[:65536])
        assert refusal(link) == (431, "The headers are over the limit of 64 KiB.")
    assert short_timeouts.exchange("GET", "/health", X_Large="a" * 60_000)[0] == 200


def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent(short_timeouts):
    with short_timeouts.connect() as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n")
        assert refusal(link) == (413, "The request body is over the limit of 8 MiB.")
    # A client that sends it all first, and wants the connection closed, still gets the answer.
    body = json.dumps({"prompt": "x" * 20_000_000}).encode()
    assert short_timeouts.exchange("POST", COMPLETIONS, body, Connection="close")[0] == 413


def test_a_pipelined_request_closes_the_connection_and_hides_no_disconnect(small_queue):
    second = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
    with small_queue.open_socket(COMPLETIONS, prompt="Hi", max_tokens=20) as link:
        link.sendall(second)
        status, headers, _ = read_reply(link)
        assert (status, headers["connection"], link.recv(1)) == (200, "close", b"")
    with small_queue.open_socket(COMPLETIONS, **LONG) as link:
        link.sendall(second)
        eventually(lambda: small_queue.load("engine", "running"))
    small_queue.assert_becomes_idle()


def test_an_offer_to_upgrade_is_declined_and_costs_no_body(short_timeouts):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AA"}
    body = {"prompt": "Hi" + " there" * 1000, "padding": "x" * 200_000, "temperature": 0}
    _, _, raw = short_timeouts.exchange("POST", COMPLETIONS, body, **offer)
    assert strict_json(raw)["choices"][0]["text"] == short_timeouts.text(**body)
    for start in (b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"nonsense\r\n\r\n"):
        with short_timeouts.connect() as link:
            link.sendall(start)
            assert refusal(link)[0] == 400
