"""The HTTP socket. The supervisor opens it first, so that a busy port fails at once."""

import contextlib
import errno
import os
import resource
import socket

from pipeline.errors import StartupError


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, on IPv4 if `host` has both kinds of address."""
    raise_open_file_limit()
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack
        )
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot resolve --host {host!r}: {error}") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        hint = "; stop the other server, or give --port" if error.errno == errno.EADDRINUSE else ""
        raise StartupError(f"cannot listen on {host} port {port}: {reason}{hint}") from None


def local_url(listener: socket.socket, scheme: str) -> str:
    """Returns a URL that a client on this machine can use."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def raise_open_file_limit() -> None:
    """Lifts the soft limit, usually 1,024, to the hard limit: each connection takes a file."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
