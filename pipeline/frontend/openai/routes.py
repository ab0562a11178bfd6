"""The /v1 endpoints."""

import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from pipeline.errors import RequestError
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.http import Cancellable, json_response, send_events
from pipeline.frontend.openai.parsing import parse
from pipeline.frontend.openai.replies import ChatReply, CompletionReply, Reply
from pipeline.frontend.openai.requests import Body, ChatBody, CompletionBody


def openai_routes(dispatcher: Dispatcher) -> list[Route]:
    started = int(time.time())

    def endpoint(shape: type[Body], make_reply: Callable[[str], Reply]) -> Cancellable[Body]:
        async def handle(body: Body, tenant: str, send: Send) -> Response | None:
            reply = make_reply(_served_name(body.model, dispatcher.model.names))
            async with dispatcher.generate(body.generation(), tenant) as stream:
                if not body.stream:
                    return json_response(reply.whole(await stream.collect(), stream.usage()))
                await send_events(send, reply.events(stream, body.stream_options))
                return None

        return Cancellable(lambda raw: parse(raw, shape), handle)

    async def models(request: Request) -> Response:
        names = dispatcher.model.names
        entry = {"object": "model", "created": started, "owned_by": "neuron-pipeline"}
        return json_response({"object": "list", "data": [{"id": name} | entry for name in names]})

    return [
        Route("/v1/chat/completions", endpoint(ChatBody, ChatReply), methods=["POST"]),
        Route("/v1/completions", endpoint(CompletionBody, CompletionReply), methods=["POST"]),
        Route("/v1/models", models),
    ]


def _served_name(requested: str | None, names: tuple[str, ...]) -> str:
    if requested and requested not in names:
        raise RequestError(
            f"The model {requested[:200]!r} does not exist. This server has: {', '.join(names)}.",
            "model",
            status=404,
            code="model_not_found",
        )
    return requested or names[0]
