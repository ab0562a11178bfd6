"""An HTTP client for a running server's admin routes."""

import ssl
from contextlib import suppress
from typing import NamedTuple

from pipeline.errors import StartupError

TIMEOUT_SECONDS = 120  # on top of the duration that the call itself asks for


class AdminClient(NamedTuple):
    """A server's base URL and admin key."""

    url: str
    key: str | None

    def call(self, method: str, path: str, seconds: float = 0) -> bytes:
        """Returns the response's body, or raises StartupError. Uses no proxy."""
        import httpx2  # here, so that a server's start does not pay for it

        base = self.url.rstrip("/").removesuffix("/v1")
        if not base.startswith(("http://", "https://")):
            raise StartupError(f"--url {self.url}: give a form like http://127.0.0.1:8080")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise StartupError("the admin key must be printable ASCII")
        headers = {"Authorization": f"Bearer {self.key.strip()}"} if self.key else {}
        tls = ssl.create_default_context()  # reads SSL_CERT_FILE, which trust_env=False would not
        try:
            with httpx2.Client(headers=headers, verify=tls, trust_env=False) as client:
                reply = client.request(method, base + path, timeout=seconds + TIMEOUT_SECONDS)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            hung_up = isinstance(error, httpx2.RemoteProtocolError)
            hint = "; if it serves TLS, give https" if hung_up else ""
            raise StartupError(f"cannot reach {base}: {str(error).rstrip('.')}{hint}") from None
        if reply.is_success:
            return reply.content
        cause = f"HTTP {reply.status_code}"
        with suppress(ValueError, LookupError, TypeError):
            cause = str(reply.json()["error"]["message"])
        if reply.status_code in (401, 403):
            cause += " Give the server and this command the same PIPELINE_ADMIN_KEY."
        raise StartupError(f"{base} refused: {cause}")
