"""A server's life. Usable as a library: it installs no signal handlers, and port 0 works."""

import logging
import math
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import Future
from typing import Self

from pipeline.checkpoint.model import Model, read_model
from pipeline.config import Settings
from pipeline.messages import Reached, Shutdown, Status, ToSupervisor
from pipeline.stage import SUPERVISOR
from pipeline.supervisor.credentials import settle_access
from pipeline.supervisor.crew import Crew, StageDiedError
from pipeline.supervisor.download import locate_model
from pipeline.supervisor.listener import is_loopback, listen, url_of
from pipeline.supervisor.placement import choose_device, place, require_sdk
from pipeline.supervisor.spot import SpotWatcher
from pipeline.transport import Mailbox

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# An unchanged status is repeated this often, to show the frontend that it has a supervisor.
REPEAT_SECONDS = 0.25
# How long the frontend gets to tell its clients that the server is ending.
FAREWELL_SECONDS = 3.0


class Server:
    """Creating one takes the port. Entering it returns once it is serving, or has been stopped."""

    model: Model

    def __init__(self, settings: Settings) -> None:
        self._settings = settings = settle_access(choose_device(settings))
        if settings.device == "neuron":
            require_sdk()
        self._spot = SpotWatcher(settings.spot_address) if settings.spot_drain else None
        self._listener = listen(settings.host, settings.port)
        self.url = url_of(self._listener, "https" if settings.tls_cert else "http")
        self.needs_key = bool(settings.api_key)
        if not self.needs_key and not is_loopback(self._listener):
            log.warning("no --api-key is set, so anyone who can reach --host can use this server")
        self.serving = False
        self._stop_asked = self._stopping = False
        self._deadline = math.inf  # of the drain
        self._announced: tuple[str, Status, float] = "", Status(), 0.0
        self._last_poll = time.monotonic()

    def __enter__(self) -> Self:
        self._folder = _socket_folder()
        self._mailbox: Mailbox[ToSupervisor] = Mailbox(self._folder, SUPERVISOR, ToSupervisor)
        self._crew = Crew(self._settings, self._mailbox, self._folder, self._listener.fileno())
        try:
            if self._spot:
                self._spot.start()
            self._crew.tend(0)
            self._load()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def watch(self) -> None:
        """Keeps the stages running until the server has drained. Raises if one cannot come back."""
        while self.serving and time.monotonic() < self._deadline:
            self._poll()

    def stop(self) -> None:
        """Begins to drain, or if called again, ends the drain. Safe in a signal handler."""
        self._stop_asked = True

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        failed = error is not None and issubclass(error, Exception)
        reason = "A server process failed." if failed else "The server is shutting down."
        try:
            if self.serving and (frontend := self._crew.child(self._crew.frontend)):
                self._mailbox.send(frontend.name, Shutdown(reason, failed))
                frontend.wait(FAREWELL_SECONDS)
        finally:
            if self._spot:
                self._spot.stop()
            self._crew.kill()
            self._listener.close()
            self._mailbox.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self) -> None:
        found: Future[tuple[Settings, Model]] = Future()
        finder = threading.Thread(target=self._find_model, args=[found], daemon=True)
        finder.start()
        while not found.done():
            finder.join(POLL_SECONDS)
            self._poll(0)
            if self._deadline < math.inf:
                return
        settings, self.model = found.result()
        self._crew.hire(settings, self.model)
        while not self.serving and self._deadline == math.inf:
            self._poll()

    def _find_model(self, found: Future[tuple[Settings, Model]]) -> None:
        """In a thread, since a download can take long."""
        settings = self._settings
        try:
            needs_weights = settings.device != "fake"
            folder, name = locate_model(settings.model_dir, "weights" if needs_weights else "text")
            model = read_model(folder, name, settings)
            found.set_result((place(settings, model.architecture), model))
        except Exception as error:
            found.set_exception(error)

    def _poll(self, seconds: float = POLL_SECONDS) -> None:
        self._mailbox.wait(seconds)
        for message in self._mailbox.receive():
            self._crew.hear(message)
            match message:
                case Reached(_, "ok"):
                    self.serving = True
                case Reached(_, "drained"):
                    self._deadline = 0.0
                case Reached(_, "broken"):
                    raise StageDiedError(
                        f"not even one token gets through: {self._crew.latest_cause}"
                    )
        now = time.monotonic()
        # If the whole machine was paused, no child is to blame for its silence.
        self._crew.tend(min(now - self._last_poll, 0.5))
        self._last_poll = now
        self._heed_stops(now)
        self._announce(now)

    def _heed_stops(self, now: float) -> None:
        if self._spot:
            self._deadline = min(self._deadline, self._spot.deadline)
        if self._stop_asked:
            grace = 0.0 if self._stopping else self._settings.grace_seconds
            self._deadline = min(self._deadline, now + grace)
            self._stop_asked, self._stopping = False, True

    def _announce(self, now: float) -> None:
        news = self._crew.frontend, self._crew.status(draining=self._deadline < math.inf)
        if news != self._announced[:2] or now > self._announced[2] + REPEAT_SECONDS:
            self._mailbox.send(*news)
            self._announced = *news, now


def _socket_folder() -> str:
    """Private to this user (0700), and short: a socket's path ends at about 100 bytes."""
    short_enough = len(os.fsencode(tempfile.gettempdir())) <= 60
    return tempfile.mkdtemp(prefix="pipeline-", dir=None if short_enough else "/tmp")
