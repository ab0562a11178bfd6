"""The Ray Serve deployment, which runs one whole server in each Ray replica."""

import asyncio
import os
import threading
from concurrent.futures import Future
from typing import Any

import ray
from ray import serve

from pipeline import logs
from pipeline.config import Config
from pipeline.ray_serve.relay import Relay
from pipeline.ray_serve.resources import as_granted, deployment_options, read_arguments
from pipeline.supervisor.credentials import resolve_access
from pipeline.supervisor.server import Server


def build(arguments: dict[str, Any]) -> Any:
    """Returns the application. The arguments are a config file's keys, or its path in `config`."""
    config = read_arguments(arguments, os.environ)
    return serve.deployment(serve.ingress()(Pipeline), **deployment_options(config)).bind(config)


class Pipeline:
    """The Ray actor. The stages are its children, and exit however it ends."""

    _server: Server | None = None

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        logs.configure("supervisor", config.server.log_level, config.server.log_format)
        granted = ray.get_runtime_context().get_assigned_resources()
        cpus = max(1, int(granted.get("CPU", 1)))
        if os.environ.get("OMP_NUM_THREADS") == str(cpus):  # Ray's, and it would go to every rank
            del os.environ["OMP_NUM_THREADS"]
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._server = server = Server(as_granted(config, granted), cpus)
        threading.Thread(target=self._supervise, args=[server], daemon=True).start()
        await asyncio.wrap_future(self._started)
        self._relay = Relay(server.url, resolve_access(config.server))

    def __serve_build_asgi_app__(self) -> Relay:
        return self._relay

    async def check_health(self) -> None:
        """Checks only the supervisor, which restarts its stages faster than Ray could."""
        if self._ended.done():
            raise self._ended.exception() or RuntimeError("the server has stopped")
        await self._relay.check_live()

    async def __del__(self) -> None:
        """Stops the server. Ray has stopped sending requests, and has waited for the open ones."""
        if self._server:
            self._server.stop()
            await asyncio.wait([asyncio.wrap_future(self._ended)])

    def _supervise(self, server: Server) -> None:
        try:
            with server:
                self._started.set_result(None)
                server.watch()
        except Exception as error:
            for future in (self._started, self._ended):
                if not future.done():
                    future.set_exception(error)
        else:
            self._ended.set_result(None)
