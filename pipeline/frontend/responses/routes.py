import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from pipeline.config import Settings
from pipeline.frontend.chat import Json
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.http import json_response, post, send_events
from pipeline.frontend.responses.replies import Reply
from pipeline.frontend.responses.requests import Item, ResponsesBody, turns_of
from pipeline.frontend.responses.store import Store


def responses_routes(dispatcher: Dispatcher, settings: Settings) -> list[Route]:
    store = Store(int(settings.response_store_mb * 2**20))

    async def create(body: ResponsesBody, tenant: str, send: Send) -> Response | None:
        earlier: list[Json] = []
        if previous := body.previous_response_id:
            earlier = msgspec.json.decode(store.get(tenant, previous, "previous_response_id").turns)
        turns = body.conversation(earlier)

        def keep(response: Json) -> None:
            if body.store is not False:
                output = turns_of(msgspec.convert(response["output"], list[Item]))
                store.put(tenant, response, turns + output)

        reply = Reply(body, dispatcher.served_name(body.model), keep)
        async with dispatcher.generate(body.generation(turns), tenant) as stream:
            if not body.stream:
                [whole] = await stream.collect()
                return json_response(reply.whole(whole, stream.usage()))
            await send_events(send, reply.events(stream))
            return None

    async def stored(request: Request) -> Response:
        tenant, id = request.scope["user"], request.path_params["id"]
        if request.method != "DELETE":
            return Response(store.get(tenant, id).response, media_type="application/json")
        store.delete(tenant, id)
        return json_response({"id": id, "object": "response", "deleted": True})

    return [
        post("/v1/responses", ResponsesBody, create),
        Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"]),
    ]
