"""Watches EC2's instance metadata service for a spot interruption notice."""

import logging
import math
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from pipeline.errors import StartupError

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "http://169.254.169.254"
POLL_SECONDS = 5.0
TIMEOUT_SECONDS = 2.0
MARGIN_SECONDS = 5.0  # the drain ends this long before the instance does, so clients get an error


class _Notice(msgspec.Struct):
    action: Literal["stop", "terminate", "hibernate"]
    time: datetime


class SpotWatcher:
    """Polls IMDSv2 in a thread, and sets `deadline` when an interruption notice arrives."""

    def __init__(self, address: str | None, poll_seconds: float = POLL_SECONDS) -> None:
        self.deadline = math.inf  # on the monotonic clock; finite once there is a notice
        self._host, self._port = _host_and_port(address or DEFAULT_ADDRESS)
        self._poll_seconds = poll_seconds
        self._token: str | None = None
        self._rebalance_logged = False
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        failures = 0
        while self.deadline == math.inf:
            try:
                self._poll()
                failures = 0
            except (OSError, ValueError, HTTPException) as error:  # never a notice
                self._token = None
                failures += 1
                if failures == 1:
                    timed_out = isinstance(error, TimeoutError)
                    hint = " (in a container, the hop limit must be 2)" if timed_out else ""
                    log.warning("cannot poll for spot notices, and will retry: %s%s", error, hint)
            if self._stopped.wait(self._poll_seconds * min(max(failures, 1), 4)):
                return

    def _poll(self) -> None:
        if raw := self._read("spot/instance-action"):
            notice = msgspec.json.decode(raw, type=_Notice)
            when = notice.time.replace(tzinfo=notice.time.tzinfo or UTC)
            left = max(0.0, when.timestamp() - time.time() - MARGIN_SECONDS)
            log.warning("EC2 will %s this instance; draining for up to %.0f s", notice.action, left)
            self.deadline = time.monotonic() + left
        elif not self._rebalance_logged and self._read("events/recommendations/rebalance"):
            log.warning("EC2 recommends a rebalance: this instance may soon be interrupted")
            self._rebalance_logged = True

    def _read(self, item: str) -> bytes | None:
        """Returns a metadata item, or None if there is no such item."""
        for _ in range(2):
            headers = {"X-aws-ec2-metadata-token": self._token or self._new_token()}
            status, body = self._call("GET", f"/latest/meta-data/{item}", headers)
            if status != 401:
                break
            self._token = None  # it has expired
        if status not in (200, 404):
            raise ValueError(f"{item} gave HTTP {status}")
        return body if status == 200 else None

    def _new_token(self) -> str:
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        status, body = self._call("PUT", "/latest/api/token", headers)
        if status != 200:
            raise ValueError(f"the request for a token gave HTTP {status}")
        self._token = body.decode()
        return self._token

    def _call(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, bytes]:
        """Returns the status and the body. http.client uses no proxy and follows no redirect."""
        with closing(HTTPConnection(self._host, self._port, TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read(4096)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme == "http" and url.hostname and url.path in ("", "/"):
            return url.hostname, url.port or 80
    except ValueError:
        pass
    raise StartupError(f"--spot-address {address}: give a form like http://HOST:PORT")
