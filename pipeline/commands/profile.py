"""`profile`: fetches a trace from a running server, and says where the time goes."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.commands.flags import COMMANDS, PROGRAM, Parser
from pipeline.errors import StartupError
from pipeline.logs import title_of
from pipeline.supervisor.background import in_thread
from pipeline.telemetry.summary import summarize
from pipeline.telemetry.trace import ROLES

# Beyond the profile's own length, for the server to gather and send it.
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
                    cause = json.load(error)["error"]["message"]
            hint = " Set PIPELINE_ADMIN_KEY, for the server and here." * (error.code in (401, 403))
            raise StartupError(f"{base} refused: {cause}{hint}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise StartupError(f"cannot reach {base}: {getattr(error, 'reason', error)}") from None


def add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    about = "also take a py-spy flame graph of each process with this role, on this machine"
    parser.add_argument("--flame", choices=ROLES, help=about)
    parser.add_argument("--torch", action="store_true", help="add torch's profile of the engine")


def profile(arguments: Sequence[str]) -> int:
    parser = Parser(prog=f"{PROGRAM} profile", description=COMMANDS["profile"], allow_abbrev=False)
    parser.add_argument("--url", default="http://127.0.0.1:8080", help="default: %(default)s")
    parser.add_argument("--admin-key", help="the server's (default: PIPELINE_ADMIN_KEY)")
    parser.add_argument("--seconds", type=float, default=5.0, help="default: 5")
    parser.add_argument("--output", type=Path, default="trace.json", help="default: %(default)s")
    add_tool_arguments(parser)
    given = parser.parse_args(arguments)
    admin = Admin(given.url, given.admin_key or os.environ.get("PIPELINE_ADMIN_KEY"))
    with profiling(admin, given.seconds, given.output, given.flame, given.torch) as trace:
        trace.exception()
    return 0


@contextmanager
def profiling(
    admin: Admin, seconds: float, output: Path, flame: str | None, torch: bool
) -> Iterator[Future[bytes]]:
    """Records until the block ends, or for this long. Then writes the files and the summary."""
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise StartupError(f"cannot write to {output}")
    admin.call("GET", "/admin/models")  # a wrong address or key shows at once
    with ExitStack() as spies:
        for pid in _local_pids(admin, flame) if flame else ():
            spies.enter_context(_spying(pid, output.with_name(f"{output.stem}-{flame}-{pid}.svg")))
        path = f"/admin/profile?seconds={seconds:g}&torch={torch}"
        trace = in_thread(admin.call, "POST", path, seconds if 0 < seconds < 1e6 else 0)
        yield trace
        if not trace.done():
            admin.call("DELETE", "/admin/profile")
        output.write_bytes(trace.result())
        print(f"{summarize(trace.result())}\n\nThe trace is in {output}: open it in Perfetto.")


def _local_pids(admin: Admin, role: str) -> list[int]:
    status = json.loads(admin.call("GET", "/status"))
    listed = [*status["processes"], status["supervisor"]]
    pids = [each["pid"] for each in listed if each["role"] == role and each["pid"]]
    if not pids:
        raise StartupError(f"--flame {role}: the server has no such process")
    for pid in pids:  # on another machine, or in a container, it is some other process's pid
        with suppress(psutil.Error):
            if " ".join(psutil.Process(pid).cmdline()).strip() == title_of(role):
                continue
        raise StartupError(f"--flame {role}: run this on the server's machine, or in its container")
    return pids


@contextmanager
def _spying(pid: int, graph: Path) -> Iterator[None]:
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=folders)):
        raise StartupError("--flame needs py-spy: pip install py-spy")
    # It never pauses the process. An idle one has no samples unless waiting counts too.
    options = ["--nonblocking", "--idle", "--threads", "--pid", str(pid), "--output", str(graph)]
    command = [program, "record", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as spy:
        try:
            assert spy.stdout
            said = next((line for line in spy.stdout if line.strip()), b"")
            if b"Sampling process" in said:
                yield
        finally:
            spy.send_signal(signal.SIGINT)
            said += spy.communicate()[0]
    if b"Wrote flamegraph" not in said:
        raise StartupError(f"py-spy failed: {said.decode(errors='replace')[-500:]}")
    print(f"The flame graph of process {pid} is in {graph}.")
