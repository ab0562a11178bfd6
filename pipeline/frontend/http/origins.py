"""Checks of `Origin` and `Host`, which keep other sites' web pages from using the server."""

from ipaddress import ip_address

from starlette.datastructures import Headers

from pipeline.config import Settings
from pipeline.errors import RequestError

# Nobody can register a name under these in the public DNS.
PRIVATE_DOMAINS = (".localhost", ".local", ".internal")


def check_origin(headers: Headers, settings: Settings) -> None:
    """Raises RequestError for a page on another origin, unless that is in --cors-origins.

    CORS alone only hides the reply: a browser sends a `text/plain` POST with no preflight.
    """
    origin = headers.get("origin")
    if origin is None or origin in settings.cors_origins or "*" in settings.cors_origins:
        return
    # Behind a proxy that rewrites `Host`, only the browser's own header can tell.
    if headers.get("sec-fetch-site") == "same-origin":
        return
    if origin.partition("://")[2].lower() != headers.get("host", "?").lower():
        message = f"Pages from {origin[:200]!r} may not use this server: see --cors-origins."
        raise RequestError(message, status=403, code="forbidden")


def checks_host(address: str, settings: Settings) -> bool:
    """Whether the server's only protection is that this address of its own is on loopback."""
    try:
        loopback = ip_address(address).is_loopback
    except ValueError:
        return False
    return loopback and not settings.api_key and "*" not in settings.allowed_hosts


def check_host(headers: Headers, settings: Settings) -> None:
    """Raises RequestError for a name that another site could resolve to 127.0.0.1.

    After such DNS rebinding, a browser takes the server for that site's own origin.
    """
    host = headers.get("host", "").lower()
    name = host.partition(":")[0].removesuffix(".")
    # A name with no dot is local, or is the start of an IPv6 address.
    if "." not in name or name.endswith(PRIVATE_DOMAINS) or name in settings.allowed_hosts:
        return
    try:
        ip_address(name)
    except ValueError:
        message = f"The host {name[:200]!r} is not allowed: set --allowed-hosts, or an API key."
        raise RequestError(message, status=403, code="forbidden") from None
