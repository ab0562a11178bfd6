"""The routes that probes call. They need no key."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.errors import RequestError
from pipeline.frontend.admission import PROBE
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.generation import Generation, Options
from pipeline.frontend.http import json_response
from pipeline.messages import Texts

ONE_TOKEN = Generation(
    prompts=Texts(["a"]),
    options=Options(temperature=0),
    max_tokens=1,
    prompt_field="prompt",
)


def health_routes(dispatcher: Dispatcher, freeze_timeout: float) -> list[Route]:
    probe: asyncio.Task[str] | None = None

    async def ready(request: Request) -> Response:
        return _verdict(dispatcher.state)

    async def live(request: Request) -> Response:
        """The supervisor mends everything but itself."""
        heard = time.monotonic() - dispatcher.status_time < freeze_timeout
        return _verdict("ok" if heard else "unsupervised")

    async def one_token() -> str:
        try:
            async with dispatcher.generate(ONE_TOKEN, PROBE) as stream:
                await stream.collect()
        except RequestError:
            return "failing"
        return "ok"

    async def generates(request: Request) -> Response:
        """Callers share one probe, so that an open route cannot load the engine."""
        nonlocal probe
        if dispatcher.state != "ok":
            return _verdict(dispatcher.state)
        if not probe or probe.done():
            probe = asyncio.create_task(one_token())
        own = probe
        while not own.done() and dispatcher.state == "ok":
            await asyncio.wait([own], timeout=0.1)
            if await request.is_disconnected():
                break
        return _verdict(own.result() if own.done() else dispatcher.state)

    return [
        *(Route(path, ready) for path in ("/health", "/v1/health", "/ping")),
        Route("/live", live),
        Route("/health_generate", generates),
    ]


def _verdict(state: str) -> Response:
    return json_response({"status": state}, 200 if state == "ok" else 503)
