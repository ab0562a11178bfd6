"""Flame graphs of a running server's processes, through py-spy."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pipeline.commands.admin_client import AdminClient
from pipeline.errors import StartupError
from pipeline.logs import process_title


def local_pids(admin: AdminClient, role: str) -> list[int]:
    """Returns the pids of the server's processes with this role, which must be local."""
    status = json.loads(admin.call("GET", "/status"))
    listed = [*status["processes"], status["supervisor"]]
    pids = [each["pid"] for each in listed if each["role"] == role and each["pid"]]
    if not pids:
        raise StartupError(f"--flame {role}: the server has no such process")
    for pid in pids:  # on another machine, or in a container, it is some other process's pid
        with suppress(psutil.Error):
            if " ".join(psutil.Process(pid).cmdline()).strip() == process_title(role):
                continue
        raise StartupError(f"--flame {role}: run this on the server's machine, or in its container")
    return pids


@contextmanager
def record_flame_graph(pid: int, graph: Path) -> Iterator[None]:
    """Samples the process until the block ends, and writes an SVG file to `graph`."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=folders)):
        raise StartupError("--flame needs py-spy: pip install py-spy")
    # --nonblocking never pauses the process. Without --idle, an idle process has no samples.
    options = ["--nonblocking", "--idle", "--threads", "--pid", str(pid), "--output", str(graph)]
    command = [program, "record", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as sampler:
        try:
            assert sampler.stdout
            output = next((line for line in sampler.stdout if line.strip()), b"")
            if b"Sampling process" in output:
                yield
        finally:
            sampler.send_signal(signal.SIGINT)
            output += sampler.communicate()[0]
    if b"Wrote flamegraph" not in output:
        raise StartupError(f"py-spy failed: {output.decode(errors='replace')[-500:]}")
    print(f"The flame graph of process {pid} is in {graph}.")
