"""Measure an OpenAI-compatible server, or compare two in alternating runs.

    throughput.py                                  start this server and measure it
    throughput.py --url http://127.0.0.1:8080      measure a running server
    throughput.py --url A --url B                  compare: the ratio is A's rate over B's
    throughput.py --rate 2 -- --max-num-seqs 8     flags after -- go to launch.py
    throughput.py --profile                        also trace every process, into trace.json

If the server needs a key, put it in BENCH_API_KEY. --profile with --url needs PIPELINE_ADMIN_KEY.
"""

import argparse
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from common import comparison, local_server
from common.http_target import HttpTarget
from pipeline.commands.admin_client import AdminClient
from pipeline.commands.profile import add_tool_arguments, profiling
from pipeline.errors import StartupError
from pipeline.telemetry.trace import MAX_PROFILE_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", nargs="+", action="extend", default=[], help="one or two")
    parser.add_argument("--model", help="the name to request (default: the first that is listed)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each request")
    help_text = "profile the first server during the runs (default: into trace.json)"
    parser.add_argument(
        "--profile", nargs="?", type=Path, const=Path("trace.json"), metavar="FILE", help=help_text
    )
    add_tool_arguments(parser)
    local_server.add_arguments(parser)
    comparison.add_arguments(parser)
    arguments = parser.parse_args()
    starts_server = bool(arguments.model_dir or arguments.flags or not arguments.url)
    if len(arguments.url) + starts_server > 2:
        parser.error("at most two servers can be compared, counting one that is started here")
    if (arguments.flame or arguments.torch) and not arguments.profile:
        parser.error("--flame and --torch need --profile")
    if arguments.profile and starts_server and not os.environ.get("PIPELINE_ADMIN_KEY"):
        os.environ["PIPELINE_ADMIN_KEY"] = secrets.token_hex(16)

    with ExitStack() as stack:
        urls = arguments.url
        if starts_server:
            server = local_server.local_server(arguments.model_dir, arguments.flags)
            urls = [stack.enter_context(server).url, *urls]
        targets = [HttpTarget(url, arguments.model, arguments.timeout) for url in urls]
        around = _profiled(urls[0], arguments) if arguments.profile else nullcontext()
        return comparison.compare(targets, arguments, around)


@contextmanager
def _profiled(url: str, arguments: argparse.Namespace) -> Iterator[None]:
    admin = AdminClient(url, os.environ.get("PIPELINE_ADMIN_KEY"))
    tools = arguments.flame, arguments.torch
    try:
        with (
            ExitStack() as outer,
            profiling(admin, MAX_PROFILE_SECONDS, arguments.profile, *tools),
        ):
            yield
            # The profile's summary prints on exit, and must not mix with JSON on stdout.
            outer.enter_context(
                redirect_stdout(sys.stderr if arguments.json == "-" else sys.stdout)
            )
            print()
    except StartupError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    raise SystemExit(main())
