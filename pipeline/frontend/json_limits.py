"""Limits on the shape of JSON, checked before anything is built from it."""

from itertools import accumulate

from pipeline.errors import RequestError

MAX_DEPTH = 128
# Each list or object costs far more to build than its bytes suggest, and streams wait meanwhile.
MAX_CONTAINERS = 250_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def check_shape(raw: bytes, subject: str, param: str | None = None) -> None:
    if raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    if len(brackets) > 2 * MAX_CONTAINERS:
        message = f"{subject} has over the limit of {MAX_CONTAINERS} lists and objects."
        raise RequestError(message, param, status=413, code="request_too_large")
    if max(accumulate(map(_STEPS.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise RequestError(f"{subject} is nested too deeply: the limit is {MAX_DEPTH}.", param)
