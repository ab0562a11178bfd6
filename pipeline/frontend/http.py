"""The HTTP plumbing that every dialect shares: bodies in, JSON and event streams out."""

import asyncio
import codecs
import secrets
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zstandard
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pipeline.errors import RequestError
from pipeline.frontend.parsing import parse
from pipeline.frontend.stream import WriteNow
from pipeline.telemetry.spans import recorder

MAX_BODY_BYTES = 8 << 20

Body = TypeVar("Body")


class Channel(NamedTuple):
    """ASGI's `send`, and a way past it for the pieces of a stream: see `Connection`."""

    send: Send
    write_now: WriteNow
    flush: Callable[[], None]  # writes what went that way and is still waiting


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(data: dict[str, Any]) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def post(
    path: str,
    shape: type[Body],
    handler: Callable[[Body, str, Channel], Awaitable[Response | None]],
) -> Route:
    """The handler gets the body, the tenant, and a way to stream in place of returning a reply."""
    return Route(path, Cancellable(lambda raw: parse(raw, shape), handler), methods=["POST"])


async def send_events(channel: Channel, events: AsyncIterator[bytes]) -> None:
    send = channel.send
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async for body in events:
            channel.flush()
            await send({"type": "http.response.body", "body": body, "more_body": True})
    finally:
        channel.flush()
    await send({"type": "http.response.body"})


class Cancellable(Generic[Body]):
    """An endpoint that reads the body, and cancels its handler if the client goes away.

    uvicorn drops writes to a closed connection silently, so only `receive` can tell.
    """

    def __init__(
        self,
        parse: Callable[[bytes], Body],
        handler: Callable[[Body, str, Channel], Awaitable[Response | None]],
    ) -> None:
        self._parse = parse
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            raw = await _read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        with recorder.span("parse a body"):
            body = self._parse(raw)
        del raw  # a stream can last long
        channel = Channel(send, *scope["shortcut"])
        work = asyncio.ensure_future(self._handler(body, scope["user"], channel))
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done() and (response := work.result()):
                await response(scope, receive, send)
        finally:
            work.cancel()
            gone.cancel()


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))
    if body.startswith(b"--") and "multipart/" in request.headers.get("content-type", ""):
        message = "The body must be JSON: forms, images, audio and files are not supported."
        raise RequestError(message)
    encoding = request.headers.get("content-encoding", "identity").lower()
    return _decompressed(bytes(body), encoding).removeprefix(codecs.BOM_UTF8)


def _decompressed(body: bytes, encoding: str) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "zstd"):
        message = f"The Content-Encoding {encoding[:40]!r} is not supported; gzip and zstd are."
        raise RequestError(message, status=415)
    try:
        if encoding == "gzip":
            body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
        else:  # TypeSafe's client uses this wherever it can
            with zstandard.ZstdDecompressor().stream_reader(body) as reader:
                body = reader.read(MAX_BODY_BYTES + 1)
    except (zlib.error, zstandard.ZstdError) as error:
        raise RequestError(f"The body is not valid {encoding}: {error}.") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise RequestError(message, status=413, code="request_too_large")
