"""torch's own profile of a few steps, as spans on the server's clock."""

import logging
import tempfile
import time
from typing import Any

import msgspec
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import profile

from pipeline.telemetry.spans import TORCH, recorder

log = logging.getLogger(__name__)

# A step can have thousands of operators, and the streams wait while they are exported.
STEPS = 8


class TorchProfile:
    def __init__(self) -> None:
        self._wanted = 0  # steps
        self._profile: profile | None = None

    def ask(self, wanted: bool) -> None:
        self._wanted = STEPS if wanted else 0
        self._finish()

    def before_step(self) -> None:
        if not (self._wanted or self._profile):
            return
        if not self._wanted:
            self._finish()
            return
        self._wanted -= 1
        if not self._profile:
            # Where steps overlap, the passes run in another thread.
            options = _ExperimentalConfig(profile_all_threads=True)
            self._profile = profile(experimental_config=options)
            with recorder.span(TORCH):
                self._profile.start()

    def _finish(self) -> None:
        if not (taken := self._profile):
            return
        self._profile = None
        with recorder.span(TORCH), tempfile.NamedTemporaryFile() as file:
            taken.stop()
            taken.export_chrome_trace(file.name)
            with open(file.name, "rb") as exported:
                trace: dict[str, Any] = msgspec.json.decode(exported.read())
        origin = trace.get("baseTimeNanoseconds", 0) / 1e9 - (time.time() - time.monotonic())
        for event in trace["traceEvents"]:
            if event.get("ph") == "X" and event.get("cat") != "Trace":
                start, track = origin + event["ts"] / 1e6, f"torch {event['pid']}/{event['tid']}"
                recorder.add(event["name"], track, start, start + event["dur"] / 1e6)
