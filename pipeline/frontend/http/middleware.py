"""Around every HTTP request: its id, its timings, its line in the log, and its metrics."""

import logging
import re
import time
from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.errors import RequestError
from pipeline.frontend.context import RequestContext, current
from pipeline.frontend.http.handlers import new_id
from pipeline.messages.control import SetProfiling
from pipeline.storage.shared_counters import SharedCounters
from pipeline.telemetry.request_metrics import STATUSES, RequestMetrics, http_counter
from pipeline.telemetry.spans import REQUEST, recorder

log = logging.getLogger(__name__)

ID_HEADERS = (b"x-request-id", b"x-typesafe-request-id")
ADDED_HEADERS = (*(name.decode() for name in ID_HEADERS), "server-timing")
USABLE_ID = re.compile(rb"[!-~]{1,200}")
NO_ROUTE = "other"
# Machines call these all day, so unless one is refused it is logged only at the debug level.
POLLED = {"/health", "/v1/health", "/ping", "/live", "/health_generate", "/metrics", "/status"}


class MetricsMiddleware:
    def __init__(
        self, routes: Sequence[Route], request_metrics: RequestMetrics, counters: SharedCounters
    ) -> None:
        self.http_requests = http_counter(counters, [*(x.path_format for x in routes), NO_ROUTE])
        self._routes = routes
        self._request_metrics = request_metrics
        self._open: set[RequestContext] = set()

    def around(self, app: ASGIApp) -> ASGIApp:
        async def observed(scope: Scope, receive: Receive, send: Send) -> None:
            headers = _id_headers(scope)
            request_context = RequestContext(
                headers[0][1].decode(), scope["method"], self._route(scope["path"])
            )
            scope["visit"] = request_context
            current.set(request_context)
            self._open.add(request_context)

            async def timed_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    request_context.status = message["status"]
                    message["headers"] = [
                        *message["headers"],
                        *headers,
                        _server_timing(request_context),
                    ]
                elif not message.get("more_body"):  # a client that has its reply finds it counted
                    self._close(request_context, scope.get("user"))
                began = time.monotonic()
                await send(message)
                request_context.blocked += time.monotonic() - began

            try:
                await app(scope, receive, timed_send)
            finally:
                self._close(request_context, scope.get("user"))

        return observed

    def note_refusal(self, error: RequestError) -> None:
        """Of bytes that never became a request."""
        request_context = RequestContext(
            new_id("req_"), "-", NO_ROUTE, status=error.status, error=error
        )
        self._open.add(request_context)
        self._close(request_context, None)

    def catch_up(self) -> None:
        """Counts what open requests have had so far, so that long streams show as they go."""
        for request_context in self._open:
            if request_context.stream and request_context.stream.begun:
                self._count(request_context)

    def watch(self, watch: SetProfiling) -> None:
        """A request is traced when it ends, or else when the profile does."""
        for request_context in () if watch.on else self._open:
            _trace(request_context, time.monotonic())

    def _route(self, path: str) -> str:
        """Never the path itself, which is a client's text."""
        path = path.rstrip("/") or "/"
        return next((x.path_format for x in self._routes if x.path_regex.match(path)), NO_ROUTE)

    def _count(self, request_context: RequestContext, closed_at: float = 0.0) -> None:
        request_metrics, model, stream = (
            self._request_metrics,
            request_context.model,
            request_context.stream,
        )
        assert stream
        tokens = request_context.tokens()
        for counter, now, before in zip(
            request_metrics.tokens, tokens, request_context.counted, strict=True
        ):
            if now > before:
                counter.add(model, amount=now - before)
        if tokens[0] and not request_context.counted[0]:
            request_metrics.lengths.observe(model, tokens[0])
        request_context.counted = tokens
        if "first_token" in request_context.observed and not stream.ended_at:
            return
        seconds = request_context.seconds(closed_at)
        for name, end in (("first_token", stream.first_token_at), ("generation", stream.ended_at)):
            if end:
                seconds[name] = end - request_context.arrived
        for name in seconds.keys() & request_metrics.phases.keys() - request_context.observed:
            request_metrics.phases[name].observe(model, seconds[name])
            request_context.observed.add(name)

    def _close(self, request_context: RequestContext, tenant: str | None) -> None:
        if request_context not in self._open:
            return
        self._open.remove(request_context)
        now, status = time.monotonic(), str(request_context.status)
        self.http_requests.add(request_context.route, status if status in STATUSES else "other")
        if ending := request_context.ending():
            self._request_metrics.requests.add(request_context.model, *ending)
        if request_context.stream:
            self._count(request_context, now)
            self._request_metrics.phases["blocked"].observe(
                request_context.model, request_context.blocked
            )
        if recorder.on:
            _trace(request_context, now)
        level = (
            logging.DEBUG
            if request_context.route in POLLED and not request_context.error
            else logging.INFO
        )
        if log.isEnabledFor(level):
            log.log(level, "request", extra={"fields": _log_fields(request_context, tenant, now)})
        request_context.stream = request_context.error = (
            None  # an idle connection keeps its last request's scope
        )


def _id_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Each is echoed if it can be. Otherwise it is the other's, or a new one."""
    given = {n: v for n, v in scope["headers"] if n in ID_HEADERS and USABLE_ID.fullmatch(v)}
    otherwise = next(iter(given.values()), None) or new_id("req_").encode()
    headers = [(name, given.get(name, otherwise)) for name in ID_HEADERS]
    if scope["path"].startswith("/v1/messages"):  # where Anthropic's clients look
        headers.append((b"request-id", headers[0][1]))
    return headers


def _server_timing(request_context: RequestContext) -> tuple[bytes, bytes]:
    seconds = request_context.seconds() | {"total": time.monotonic() - request_context.arrived}
    return b"server-timing", ", ".join(f"{x};dur={1e3 * seconds[x]:.1f}" for x in seconds).encode()


def _log_fields(
    request_context: RequestContext, tenant: str | None, now: float
) -> dict[str, object]:
    fields: dict[str, object] = {
        "id": request_context.id,
        "method": request_context.method,
        "route": request_context.route,
    }
    fields |= {"status": request_context.status, "key": tenant, "model": request_context.model}
    fields |= zip(("outcome", "cause"), request_context.ending() or (), strict=False)
    seconds = request_context.seconds(now)
    if request_context.stream:
        names = ("prompt_tokens", "cached_tokens", "output_tokens")
        fields |= zip(names, request_context.tokens(), strict=True)
        seconds["blocked"] = request_context.blocked
    seconds["total"] = now - request_context.arrived
    fields |= {f"{name}_ms": round(1e3 * value, 1) for name, value in seconds.items()}
    return {name: value for name, value in fields.items() if value not in (None, "")}


def _trace(request_context: RequestContext, now: float) -> None:
    if request_context.stream:
        prompt, _, output = request_context.tokens()
        track, details = (
            f"{REQUEST} {id(request_context)} {request_context.arrived}",
            {"id": request_context.id},
        )
        counts = {"prompt_tokens": prompt, "output_tokens": output}
        recorder.add(request_context.route, track, request_context.arrived, now, details | counts)
        for name, (start, end) in request_context.stages(now).items():
            recorder.add(name, track, start, end)
