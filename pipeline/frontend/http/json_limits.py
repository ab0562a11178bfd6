"""Limits on the depth and size of JSON, checked before it is decoded.

Each value costs far more to build than its bytes suggest, and streams wait meanwhile.
"""

from itertools import accumulate

from pipeline.errors import RequestError

MAX_DEPTH = 128
MAX_CONTAINERS = 250_000
MAX_STRINGS = 500_000  # keys included
MAX_MEMBERS = 120_000
MAX_VALUES = 1_100_000  # a million token ids fit

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def check_json_limits(raw: bytes | bytearray, subject: str, param: str | None = None) -> None:
    """Raises RequestError if the JSON, which need not be valid, is over a limit."""
    if len(raw) <= 2 * MAX_MEMBERS and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return

    def check(count: int, limit: int, things: str) -> None:
        if count > limit:
            message = f"{subject} has over the limit of {limit} {things}."
            raise RequestError(message, param, status=413, code="request_too_large")

    unescaped = bytes(raw).replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE)
    check(marks.count(b'"') // 2, MAX_STRINGS, "strings")
    outside = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    brackets = outside.translate(None, b":,")
    check(len(brackets) // 2, MAX_CONTAINERS, "lists and objects")
    check(outside.count(b":"), MAX_MEMBERS, "keys")
    check(outside.count(b","), MAX_VALUES, "values")
    if max(accumulate(map(_STEPS.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise RequestError(f"{subject} is nested too deeply: the limit is {MAX_DEPTH}.", param)
