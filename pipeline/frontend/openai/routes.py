"""OpenAI's completions and models, and SageMaker's one route for both kinds of completion."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from pipeline.frontend.chat import Json
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.http import Cancellable, json_response, post, send_events
from pipeline.frontend.openai.replies import ChatReply, CompletionReply
from pipeline.frontend.openai.requests import Body, ChatBody, CompletionBody, parse_either


def openai_routes(dispatcher: Dispatcher) -> list[Route]:
    started = int(time.time())

    async def complete(body: Body, tenant: str, send: Send) -> Response | None:
        make_reply = ChatReply if isinstance(body, ChatBody) else CompletionReply
        reply = make_reply(dispatcher.served_name(body.model), dispatcher.model.fingerprint)
        async with dispatcher.generate(body.generation(), tenant) as stream:
            if not body.stream:
                return json_response(reply.whole(await stream.collect(), stream.usage()))
            await send_events(send, reply.events(stream, body.stream_options))
            return None

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "neuron-pipeline"}

    async def models(request: Request) -> Response:
        names, day = dispatcher.model.names, time.strftime("%Y-%m-%d", time.gmtime(started))
        for_typesafe = [{"name": name, "description": name, "release_date": day} for name in names]
        return json_response(
            {"object": "list", "data": [*map(card, names)], "models": for_typesafe}
        )

    async def model(request: Request) -> Response:
        return json_response(card(dispatcher.served_name(request.path_params["id"])))

    return [
        post("/v1/chat/completions", ChatBody, complete),
        post("/v1/completions", CompletionBody, complete),
        Route("/invocations", Cancellable(parse_either, complete), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", model),
    ]
