"""Runs work that would block the supervisor's loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Runs `work` in a daemon thread. A ThreadPoolExecutor's threads would block the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
