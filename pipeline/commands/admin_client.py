"""Calls a running server, with its admin key."""

import json
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException, RemoteDisconnected
from typing import NamedTuple

from pipeline.errors import StartupError

# For the answer, beyond the seconds that the call itself asks for.
PATIENCE_SECONDS = 120


class Admin(NamedTuple):
    url: str
    key: str | None

    def call(self, method: str, path: str, seconds: float = 0) -> bytes:
        base = self.url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if not base.startswith(("http://", "https://")):
            raise StartupError(f"--url {self.url}: give a form like http://127.0.0.1:8080")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise StartupError("the admin key must be printable ASCII")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(base + path, headers=headers, method=method)
            with direct.open(request, timeout=seconds + PATIENCE_SECONDS) as reply:
                return bytes(reply.read())
        except urllib.error.HTTPError as error:
            with error:
                cause = f"HTTP {error.code}"
                with suppress(ValueError, LookupError, TypeError):
                    cause = str(json.load(error)["error"]["message"])
            if error.code in (401, 403):
                cause += " Give the server and this command the same PIPELINE_ADMIN_KEY."
            raise StartupError(f"{base} refused: {cause}") from None
        except (OSError, ValueError, HTTPException) as error:
            hint = "; if it serves TLS, give https" * isinstance(error, RemoteDisconnected)
            cause = getattr(error, "reason", str(error))
            raise StartupError(f"cannot reach {base}: {cause}{hint}") from None
