"""Reads request bodies, within a limit on each and a budget for all."""

import zlib
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import zstandard
from starlette.requests import Request

from pipeline.errors import RequestError, too_many_requests
from pipeline.frontend.context import current_context
from pipeline.frontend.http.parsing import check_json_limits
from pipeline.frontend.yielding import LARGE_BYTES, yield_if_large, yield_to_streams

MAX_BODY_BYTES = 8 << 20
BUDGET_BYTES = 192 << 20  # for the bodies of all open requests at one frontend
# So that a flood locks out nobody, small bodies may pass the budget by this much, and keys that
# hold little by twice as much.
RESERVE_BYTES = 32 << 20

# The bytes of each tenant's bodies. A body counts until its request ends, parsed or not.
_open_bytes: Counter[str] = Counter()


@asynccontextmanager
async def read_body(request: Request) -> AsyncIterator[bytearray]:
    """Yields the body's JSON, checked against the limits. Raises RequestError."""
    context, tenant = current_context(), request.user
    try:
        yield await _read(request)
    finally:
        _open_bytes[tenant] -= context.body_bytes


async def _read(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():
        _check_size(len(body) + len(part))
        charge_budget(len(part), request.user)
        body += part
    if body.startswith(b"--") and "multipart/" in request.headers.get("content-type", ""):
        message = "The body must be JSON: forms, images, audio and files are not supported."
        raise RequestError(message)
    if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
        await yield_if_large()
        if len(plain := _decompressed(body, encoding, LARGE_BYTES)) > LARGE_BYTES:
            await yield_to_streams()
            plain = _decompressed(body, encoding, MAX_BODY_BYTES)
        _check_size(len(plain))
        charge_budget(len(plain) - len(body), request.user)
        body = bytearray(plain)
    await yield_if_large()
    check_json_limits(body, "The body")
    return body


def charge_budget(size: int, tenant: str) -> None:
    """Counts more bytes for the current request, such as stored ones that it refers to."""
    context, limit = current_context(), BUDGET_BYTES
    if _open_bytes[tenant] + size <= MAX_BODY_BYTES:
        limit += 2 * RESERVE_BYTES
    elif context.body_bytes + size <= LARGE_BYTES:
        limit += RESERVE_BYTES
    if size > 0 and _open_bytes.total() + size > limit:
        message = f"Open requests' bodies are over the limit of {BUDGET_BYTES >> 20} MiB."
        raise too_many_requests(message, "memory_full", 1)
    context.body_bytes += size
    _open_bytes[tenant] += size


def _decompressed(body: bytearray, encoding: str, limit: int) -> bytes:
    """Returns the decompressed body, cut at one byte over the limit."""
    if encoding not in ("gzip", "zstd"):  # TypeSafe's client uses zstd wherever it can
        message = f"The Content-Encoding {encoding[:40]!r} is not supported; gzip and zstd are."
        raise RequestError(message, status=415)
    try:
        if encoding == "zstd":
            return zstandard.ZstdDecompressor().stream_reader(body).read(limit + 1)
        # Not GzipFile, which would take seconds over a body of empty members.
        member = zlib.decompressobj(wbits=31)
        plain = member.decompress(body, limit + 1)
        if len(plain) <= limit and (member.unused_data or not member.eof):
            raise zlib.error("it is cut off, or has more than one member")
        return plain
    except (zlib.error, zstandard.ZstdError) as error:
        raise RequestError(f"The body is not valid {encoding}: {error}.") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise RequestError(message, status=413, code="request_too_large")
