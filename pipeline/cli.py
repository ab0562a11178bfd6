"""The command line: serve, compile or doctor."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType

from pipeline import logs
from pipeline.commands.compile import compile_model
from pipeline.commands.doctor import doctor
from pipeline.commands.flags import PROGRAM, parse_command
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.supervisor.banner import banner
from pipeline.supervisor.crew import StageDiedError
from pipeline.supervisor.download import locate_model
from pipeline.supervisor.server import Server


def main(arguments: Sequence[str] | None = None) -> int:
    status = _run(sys.argv[1:] if arguments is None else arguments)
    if threading.active_count() > 1:  # Python would wait for an abandoned download
        sys.stdout.flush()
        os._exit(status)
    return status


def _run(arguments: Sequence[str]) -> int:
    # An exception would wait for a download's threads, and there is nothing to clean up yet.
    _on_stop_signals(lambda number, _: os._exit(128 + number))
    try:
        command = parse_command(arguments, os.environ)
        settings, role = command.settings, command.name.replace("serve", "supervisor")
        logs.configure(role, settings.log_level)
        logs.set_title(role)
        if command.name == "serve":
            return _serve(settings)
        if command.name == "compile":
            folder, _ = locate_model(settings.model_dir)
            _on_stop_signals(signal.default_int_handler)
            return compile_model(settings, folder)
        if command.self_test:
            from pipeline.commands.self_test import self_test  # it needs torch

            _on_stop_signals(signal.default_int_handler)
            return self_test(settings)
        return doctor(settings)
    except KeyboardInterrupt:
        return 130
    except (StartupError, StageDiedError) as error:
        print(f"{PROGRAM}: error:", *str(error).split(), file=sys.stderr)
        return 1


def _serve(settings: Settings) -> int:
    server = Server(settings)
    _on_stop_signals(lambda *_: server.stop())
    with server:
        if server.serving:
            print(banner(server.url, server.model, server.needs_key), flush=True)
        server.watch()
    return 0


def _on_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
