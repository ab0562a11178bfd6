"""Records a few steps with torch's profiler, as spans on the server's clock."""

import logging
import tempfile
import time
from pathlib import Path

import msgspec
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import profile

from pipeline.telemetry.spans import TORCH, recorder

log = logging.getLogger(__name__)

# A step can have thousands of operators, and the streams wait while they are exported.
STEPS = 8


class TorchProfile:
    """Runs torch's profiler for the first STEPS steps of a profile."""

    def __init__(self) -> None:
        self._steps_left = 0
        self._profile: profile | None = None

    def set_enabled(self, enabled: bool) -> None:
        self._steps_left = STEPS if enabled else 0
        self._advance()

    def before_step(self) -> None:
        if self._steps_left or self._profile:
            self._advance()
            self._steps_left = max(0, self._steps_left - 1)

    def _advance(self) -> None:
        """Starts or ends the profiler. A failure, as on a full disk, must not stop the engine."""
        try:
            if self._steps_left and not self._profile:
                # Where steps overlap, the passes run in another thread.
                options = _ExperimentalConfig(profile_all_threads=True)
                with recorder.span(TORCH):
                    (started := profile(experimental_config=options)).start()
                self._profile = started
            elif not self._steps_left and (finished := self._profile):
                self._profile = None
                with recorder.span(TORCH):
                    _export(finished)
        except Exception as error:
            self._steps_left = 0
            log.warning("torch's profiler failed: %r", error)
            recorder.note(f"torch's profiler failed: {error!r:.200}")


def _export(finished: profile) -> None:
    finished.stop()
    with tempfile.TemporaryDirectory() as folder:
        finished.export_chrome_trace(str(path := Path(folder, "trace.json")))
        trace = msgspec.json.decode(path.read_bytes())
    origin = trace.get("baseTimeNanoseconds", 0) / 1e9 - (time.time() - time.monotonic())
    for event in trace["traceEvents"]:
        if event.get("ph") == "X" and event.get("cat") != "Trace":
            start, track = origin + event["ts"] / 1e6, f"torch {event['pid']}/{event['tid']}"
            recorder.add(event["name"], track, start, start + event["dur"] / 1e6)
