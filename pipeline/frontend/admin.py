"""The routes that load and unload the declared models. `Access` keeps them to the admin key."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.frontend.chat import Json
from pipeline.frontend.description import describe_model
from pipeline.frontend.http import json_response
from pipeline.frontend.switchboard import Switchboard
from pipeline.messages import Order


def admin_routes(board: Switchboard) -> list[Route]:
    def card(name: str) -> Json:
        return describe_model(board.status, name) | {"error": board.status.models[name].error}

    async def models(request: Request) -> Response:
        return json_response({"models": [card(name) for name in board.status.models]})

    def route(action: Any) -> Route:
        async def order(request: Request) -> Response:
            """If the client leaves, the supervisor still finishes."""
            name = board.declared_name(request.path_params["name"] or "/")
            board.refuse_if_draining()
            await board.ask(Order("", action, name))
            return json_response(card(name))

        return Route(f"/admin/models/{{name:path}}/{action}", order, methods=["POST"])

    return [Route("/admin/models", models), *map(route, ("load", "unload", "reload"))]
