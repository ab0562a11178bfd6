"""The Responses routes. The supervisor stores responses, so that every frontend finds them."""

import asyncio
from contextlib import suppress

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.errors import RequestError
from pipeline.frontend.chat import Json
from pipeline.frontend.http import Channel, json_response, post, send_events
from pipeline.frontend.responses.replies import Reply
from pipeline.frontend.responses.requests import Item, ResponsesBody, turns_of
from pipeline.frontend.switchboard import Switchboard
from pipeline.messages import Keep, Recall, Stored

STORE_SECONDS = 10.0


def responses_routes(board: Switchboard) -> list[Route]:
    async def recall(question: Recall, field: str | None = None) -> Stored:
        id = question.response_id = question.response_id[:80]  # longer than any that exists
        try:
            answer = await asyncio.wait_for(board.ask(question), STORE_SECONDS)
        except TimeoutError:
            raise RequestError("The response store does not answer.", status=503) from None
        if not answer.stored:
            message = f"There is no stored response {id!r}. It may have been dropped."
            raise RequestError(message, field, status=404, code="previous_response_not_found")
        return answer.stored

    async def create(body: ResponsesBody, tenant: str, channel: Channel) -> Response | None:
        earlier: list[Json] = []
        if previous := body.previous_response_id:
            stored = await recall(Recall("", tenant, previous), "previous_response_id")
            earlier = msgspec.json.decode(stored.turns)
        turns = body.conversation(earlier)

        async def keep(response: Json) -> None:
            """Before the client has it, since its next request may go to another frontend."""
            if body.store is not False:
                output = turns_of(msgspec.convert(response["output"], list[Item]))
                stored = Stored(msgspec.json.encode(response), msgspec.json.encode(turns + output))
                with suppress(TimeoutError, RequestError):  # the reply itself is still good
                    question = Keep("", tenant, response["id"], stored)
                    await asyncio.wait_for(board.ask(question), STORE_SECONDS)

        served, name = board.find(body.model)
        reply = Reply(body, name, keep)
        async with served.generate(body.generation(turns), tenant) as stream:
            if not body.stream:
                [whole] = await stream.collect()
                return json_response(await reply.whole(whole, stream.usage()))
            await send_events(channel, reply.events(stream))
            return None

    async def stored(request: Request) -> Response:
        id, delete = request.path_params["id"], request.method == "DELETE"
        found = await recall(Recall("", request.scope["user"], id, delete))
        if delete:
            return json_response({"id": id, "object": "response", "deleted": True})
        return Response(found.response, media_type="application/json")

    return [
        post("/v1/responses", ResponsesBody, create),
        Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"]),
    ]
