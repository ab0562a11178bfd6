"""Who may call what. A path is closed unless it is named as open, so none is left unguarded."""

import hmac
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from pipeline.config import Settings
from pipeline.errors import RequestError
from pipeline.frontend.http.origins import check_host, check_origin, checks_host

ADMIN, ANYONE = "admin", "anyone"


def tenant_names(settings: Settings) -> list[str]:
    return [*(f"key-{number}" for number in range(len(settings.api_key))), ADMIN, ANYONE]


def may_see_totals(tenant: str, settings: Settings) -> bool:
    """Whether the tenant may read the server's token counts, which tell what other keys sent."""
    return tenant == ADMIN or len(settings.api_key) < 2 or settings.open_metrics


class Access:
    def __init__(self, settings: Settings, open_paths: Collection[str]) -> None:
        self._settings = settings
        self._checks_host = checks_host(settings.host, settings)
        self._open_paths = open_paths
        self._needs_key = bool(settings.api_key)
        # Keys are looked up by a keyed hash, so the time that takes says nothing about any of them.
        self._secret = secrets.token_bytes(32)
        names = dict(zip(settings.api_key, tenant_names(settings), strict=False))
        names |= {settings.admin_key: ADMIN} if settings.admin_key else {}
        self._tenants = {self._digest(key.encode()): name for key, name in names.items()}

    def tenant(self, scope: Scope) -> str:
        """Who is calling. Raises RequestError if they may not."""
        path: str = scope["path"]
        headers = Headers(scope=scope)
        check_origin(headers, self._settings)
        if self._checks_host:
            check_host(headers, self._settings)
        key = _key(scope)
        tenant = self._tenants.get(self._digest(key)) if key and self._tenants else None
        if path == "/admin" or path.startswith("/admin/"):
            if ADMIN not in self._tenants.values():
                raise _forbidden("/admin is closed: the server has no --admin-key.")
            if tenant is None:
                raise _unauthorized(key)
            if tenant != ADMIN:
                raise _forbidden("/admin needs the admin key.")
        elif tenant is None and self._needs_key and path not in self._open_paths:
            raise _unauthorized(key)
        elif path == "/metrics" and not may_see_totals(tenant or ANYONE, self._settings):
            raise _forbidden("With several keys, /metrics needs the admin key or --open-metrics.")
        return tenant or ANYONE

    def _digest(self, key: bytes) -> bytes:
        return hmac.digest(self._secret, key, "sha256")


def _key(scope: Scope) -> bytes:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _unauthorized(key: bytes) -> RequestError:
    message = "The API key is not valid." if key else "Send a key in `Authorization: Bearer KEY`."
    headers = {"www-authenticate": "Bearer"}
    return RequestError(message, status=401, code="invalid_api_key", headers=headers)


def _forbidden(message: str) -> RequestError:
    return RequestError(message, status=403, code="forbidden")
