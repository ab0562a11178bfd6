"""Around every HTTP request: its id, its timings, its line in the log, and its metrics."""

import logging
import re
import time
from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.errors import RequestError
from pipeline.frontend.context import Visit, current
from pipeline.frontend.http.handlers import new_id
from pipeline.messages.control import Watch
from pipeline.storage.shared_counters import Ledger
from pipeline.telemetry.request_metrics import STATUSES, Meters, http_counter
from pipeline.telemetry.spans import REQUEST, recorder

log = logging.getLogger(__name__)

ID_HEADERS = (b"x-request-id", b"x-typesafe-request-id")
ADDED_HEADERS = (*(name.decode() for name in ID_HEADERS), "server-timing")
USABLE_ID = re.compile(rb"[!-~]{1,200}")
NO_ROUTE = "other"
# Machines call these all day, so unless one is refused it is logged only at the debug level.
POLLED = {"/health", "/v1/health", "/ping", "/live", "/health_generate", "/metrics", "/status"}


class Observer:
    def __init__(self, routes: Sequence[Route], meters: Meters, ledger: Ledger) -> None:
        self.http_requests = http_counter(ledger, [*(x.path_format for x in routes), NO_ROUTE])
        self._routes = routes
        self._meters = meters
        self._open: set[Visit] = set()

    def around(self, app: ASGIApp) -> ASGIApp:
        async def observed(scope: Scope, receive: Receive, send: Send) -> None:
            headers = _id_headers(scope)
            visit = Visit(headers[0][1].decode(), scope["method"], self._route(scope["path"]))
            scope["visit"] = visit
            current.set(visit)
            self._open.add(visit)

            async def timed_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    visit.status = message["status"]
                    message["headers"] = [*message["headers"], *headers, _server_timing(visit)]
                elif not message.get("more_body"):  # a client that has its reply finds it counted
                    self._close(visit, scope.get("user"))
                began = time.monotonic()
                await send(message)
                visit.blocked += time.monotonic() - began

            try:
                await app(scope, receive, timed_send)
            finally:
                self._close(visit, scope.get("user"))

        return observed

    def note_refusal(self, error: RequestError) -> None:
        """Of bytes that never became a request."""
        visit = Visit(new_id("req_"), "-", NO_ROUTE, status=error.status, error=error)
        self._open.add(visit)
        self._close(visit, None)

    def catch_up(self) -> None:
        """Counts what open requests have had so far, so that long streams show as they go."""
        for visit in self._open:
            if visit.stream and visit.stream.begun:
                self._count(visit)

    def watch(self, watch: Watch) -> None:
        """A request is traced when it ends, or else when the profile does."""
        for visit in () if watch.on else self._open:
            _trace(visit, time.monotonic())

    def _route(self, path: str) -> str:
        """Never the path itself, which is a client's text."""
        path = path.rstrip("/") or "/"
        return next((x.path_format for x in self._routes if x.path_regex.match(path)), NO_ROUTE)

    def _count(self, visit: Visit, closed_at: float = 0.0) -> None:
        meters, model, stream = self._meters, visit.model, visit.stream
        assert stream
        tokens = visit.tokens()
        for counter, now, before in zip(meters.tokens, tokens, visit.counted, strict=True):
            if now > before:
                counter.add(model, amount=now - before)
        if tokens[0] and not visit.counted[0]:
            meters.lengths.observe(model, tokens[0])
        visit.counted = tokens
        if "first_token" in visit.observed and not stream.ended_at:
            return
        seconds = visit.seconds(closed_at)
        for name, end in (("first_token", stream.first_token_at), ("generation", stream.ended_at)):
            if end:
                seconds[name] = end - visit.arrived
        for name in seconds.keys() & meters.phases.keys() - visit.observed:
            meters.phases[name].observe(model, seconds[name])
            visit.observed.add(name)

    def _close(self, visit: Visit, tenant: str | None) -> None:
        if visit not in self._open:
            return
        self._open.remove(visit)
        now, status = time.monotonic(), str(visit.status)
        self.http_requests.add(visit.route, status if status in STATUSES else "other")
        if ending := visit.ending():
            self._meters.requests.add(visit.model, *ending)
        if visit.stream:
            self._count(visit, now)
            self._meters.phases["blocked"].observe(visit.model, visit.blocked)
        if recorder.on:
            _trace(visit, now)
        level = logging.DEBUG if visit.route in POLLED and not visit.error else logging.INFO
        if log.isEnabledFor(level):
            log.log(level, "request", extra={"fields": _log_fields(visit, tenant, now)})
        visit.stream = visit.error = None  # an idle connection keeps its last request's scope


def _id_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Each is echoed if it can be. Otherwise it is the other's, or a new one."""
    given = {n: v for n, v in scope["headers"] if n in ID_HEADERS and USABLE_ID.fullmatch(v)}
    otherwise = next(iter(given.values()), None) or new_id("req_").encode()
    headers = [(name, given.get(name, otherwise)) for name in ID_HEADERS]
    if scope["path"].startswith("/v1/messages"):  # where Anthropic's clients look
        headers.append((b"request-id", headers[0][1]))
    return headers


def _server_timing(visit: Visit) -> tuple[bytes, bytes]:
    seconds = visit.seconds() | {"total": time.monotonic() - visit.arrived}
    return b"server-timing", ", ".join(f"{x};dur={1e3 * seconds[x]:.1f}" for x in seconds).encode()


def _log_fields(visit: Visit, tenant: str | None, now: float) -> dict[str, object]:
    fields: dict[str, object] = {"id": visit.id, "method": visit.method, "route": visit.route}
    fields |= {"status": visit.status, "key": tenant, "model": visit.model}
    fields |= zip(("outcome", "cause"), visit.ending() or (), strict=False)
    seconds = visit.seconds(now)
    if visit.stream:
        names = ("prompt_tokens", "cached_tokens", "output_tokens")
        fields |= zip(names, visit.tokens(), strict=True)
        seconds["blocked"] = visit.blocked
    seconds["total"] = now - visit.arrived
    fields |= {f"{name}_ms": round(1e3 * value, 1) for name, value in seconds.items()}
    return {name: value for name, value in fields.items() if value not in (None, "")}


def _trace(visit: Visit, now: float) -> None:
    if visit.stream:
        prompt, _, output = visit.tokens()
        track, details = f"{REQUEST} {id(visit)} {visit.arrived}", {"id": visit.id}
        counts = {"prompt_tokens": prompt, "output_tokens": output}
        recorder.add(visit.route, track, visit.arrived, now, details | counts)
        for name, (start, end) in visit.stages(now).items():
            recorder.add(name, track, start, end)
