import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
import uvloop

from pipeline.frontend.app import create_app
from pipeline.frontend.connection import Connection
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.messages import Heartbeat, Reached, Ready, ToFrontend
from pipeline.stage import HEARTBEAT_SECONDS, SUPERVISOR, Assignment, run_child
from pipeline.transport import Mailbox


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The supervisor says when to stop."""
        yield


async def serve_http(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    name, settings = assignment.name, assignment.settings
    dispatcher = Dispatcher(name, settings, assignment.found_model, mailbox.send)
    Connection.client_timeout = settings.client_timeout
    config = uvicorn.Config(
        create_app(dispatcher, settings),
        http=Connection,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=socket.SOMAXCONN,
        # Longer than clients and load balancers keep an idle connection, so they close it first.
        timeout_keep_alive=620,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)

    connections = cast(set[Connection], server.server_state.connections)
    announced = False

    def deliver() -> None:
        nonlocal announced
        for message in mailbox.receive():
            dispatcher.handle(message)
        server.should_exit = dispatcher.shutdown is not None
        # Reported from here, so that the URL that is printed never answers "loading".
        if not announced and (announced := dispatcher.state == "ok"):
            mailbox.send(SUPERVISOR, Reached(name, "ok"))

    while not dispatcher.status_time:  # after a restart, the server is not "loading"
        mailbox.wait(HEARTBEAT_SECONDS)
        deliver()
    asyncio.get_running_loop().add_reader(mailbox.fileno(), deliver)
    serving = asyncio.create_task(server.serve([socket.socket(fileno=assignment.listener)]))
    mailbox.send(SUPERVISOR, Ready(name))
    while not serving.done():
        mailbox.send(SUPERVISOR, Heartbeat(name, dispatcher.load()))
        if dispatcher.status.draining and not any(each.busy for each in connections):
            mailbox.send(SUPERVISOR, Reached(name, "drained"))
        await asyncio.wait([serving], timeout=HEARTBEAT_SECONDS)
    serving.result()


run_child(ToFrontend, lambda assignment, mailbox: uvloop.run(serve_http(assignment, mailbox)))
