"""The admin client, against a mock server on loopback."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from pipeline.commands.admin_client import AdminClient
from pipeline.errors import StartupError
from tests.support.server import free_port


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/hang-up":
            self.send_response(int(self.path[1:]))
            self.end_headers()
            self.wfile.write(self.headers["Authorization"].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def address(tmp_path, monkeypatch):
    """Serves TLS with a private certificate, whose authority is in SSL_CERT_FILE."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_ssl_cert_file_is_trusted_and_a_proxy_is_ignored(address, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert AdminClient(f"{address}/v1/", "key").call("GET", "/200") == b"Bearer key"
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(StartupError, match="CERTIFICATE_VERIFY_FAILED"):
        AdminClient(address, "key").call("GET", "/200")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/502", "refused: HTTP 502$"),
        ("/401", "the same PIPELINE_ADMIN_KEY"),
        ("/hang-up", "cannot reach .* if it serves TLS, give https"),
    ],
)
def test_a_failure_is_reported_with_its_cause(address, path, cause):
    with pytest.raises(StartupError, match=cause):
        AdminClient(address, "key").call("GET", path)
