"""From every process's spans to one trace, in Chrome's JSON format."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import msgspec
from msgspec import Struct

from pipeline.messages.base import Role
from pipeline.telemetry.spans import DEVICE, LOOP, REQUEST, SILENT, Span, SpanBatch, Touch

FORMAT_VERSION = 1
MOST_PROFILE_SECONDS = 3600
FIRST_TRACK = 2**30  # past any real thread's id
ROLES = (*get_args(Role), "supervisor")

Event = dict[str, Any]


@dataclass(eq=False)
class ProfiledProcess:
    name: str
    role: str
    pid: int
    model: str | None = None
    asked_at: float = field(default_factory=time.monotonic)
    frozen: bool = False  # it lives, and did not answer when the profile ended
    batches: list[bytes] = field(default_factory=list)
    complete: bool = False


class Use(Struct):
    """What one process took. Its CPU time is known only for when it answered."""

    name: str
    role: str
    pid: int
    model: str | None
    seconds: float
    answered_seconds: float
    cpu_seconds: float
    runnable_seconds: float


class About(Struct):
    version: int
    seconds: float
    processes: list[Use]
    notes: list[str]  # on what is missing


def build_trace(
    watched: list[ProfiledProcess], start: float, end: float, notes: list[str]
) -> bytes:
    events: list[Event] = []
    about = About(FORMAT_VERSION, end - start, [], notes)
    renamed: dict[str, str] = {}
    touches, tids = [], itertools.count(FIRST_TRACK)
    for process in sorted(watched, key=lambda each: ROLES.index(each.role)):
        batches = [msgspec.msgpack.decode(each, type=SpanBatch) for each in process.batches]
        first = process.asked_at
        since, until = (batches[0].since, batches[-1].until) if batches else (first, first)
        last = max(until, end) if process.frozen else until
        spans = _within([span for batch in batches for span in batch.spans], since, until)
        if process.role == "engine":
            spans += _idle_gaps(spans, since, until)
        spans += [Span(SILENT, LOOP, first, since), Span(SILENT, LOOP, until, last)]
        events += _process_events(process, len(about.processes))
        events += _span_events(process.pid, _within(spans, first, last), start, tids)
        cpu = sum(x.cpu_seconds for x in batches), sum(x.runnable_seconds for x in batches)
        identity = process.name, process.role, process.pid, process.model
        about.processes.append(Use(*identity, last - first, until - since, *cpu))
        for batch in batches:
            touches += [(process.pid, touch) for touch in batch.touches]
            renamed |= batch.renamed
            about.notes += [f"{process.name}: {note}" for note in batch.notes]
    events += _arrows(touches, renamed, start)
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about})


def _idle_gaps(spans: list[Span], since: float, until: float) -> list[Span]:
    passes = [span for span in spans if span.track == DEVICE]
    ends, starts = [since, *(x.end for x in passes)], [*(x.start for x in passes), until]
    return [Span("idle", DEVICE, *gap) for gap in zip(ends, starts, strict=True)]


def _within(spans: list[Span], since: float, until: float) -> list[Span]:
    """Outer ones first."""
    for span in spans:
        span.start, span.end = max(span.start, since), min(span.end, until)
    return sorted((x for x in spans if x.start < x.end), key=lambda x: (x.start, -x.end))


def _process_events(process: ProfiledProcess, place: int) -> list[Event]:
    name = f"{process.name} ({process.model})" if process.model else process.name
    return [
        {"ph": "M", "pid": process.pid, "name": "process_name", "args": {"name": name}},
        {
            "ph": "M",
            "pid": process.pid,
            "name": "process_sort_index",
            "args": {"sort_index": place},
        },
    ]


def _span_events(
    pid: int, spans: list[Span], origin: float, spare_tids: Iterator[int]
) -> Iterator[Event]:
    tids: defaultdict[str, int] = defaultdict(spare_tids.__next__, {LOOP: pid})
    for span in spans:
        start, end = _micros(span.start, origin), _micros(span.end, origin)
        event: Event = {"name": span.name, "pid": pid, "ts": start}
        if span.details:
            event["args"] = span.details
        if span.track.startswith(REQUEST):  # these overlap, so they are asynchronous
            event |= {"cat": REQUEST, "tid": pid, "id": f"{pid}/{span.track}"}
            yield event | {"ph": "b"}
            yield event | {"ph": "e", "ts": end, "args": {}}
        else:
            own = {"cat": span.track, "tid": tids[span.track], "dur": end - start}
            yield event | own | {"ph": "X"}
    for track, tid in tids.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}}


def _arrows(
    touches: list[tuple[int, Touch]], renamed: dict[str, str], origin: float
) -> Iterator[Event]:
    """From a message's sending to its handling, and from there to what that process sent next."""
    underway: dict[tuple[str, str, int | None], tuple[int, Touch]] = {}
    handled: dict[tuple[str, int], tuple[int, Touch]] = {}
    for number, (pid, touch) in enumerate(sorted(touches, key=lambda each: each[1].time)):
        request, message = touch.request, (touch.request, touch.message, touch.token)
        if touch.sent:
            earlier = handled.pop((request, pid), None)
            earlier = earlier or handled.pop((renamed.get(request, ""), pid), None)
            underway[message] = pid, touch
        else:
            earlier = underway.pop(message, None)
            handled[request, pid] = pid, touch
        if earlier:
            # Chromium binds an arrow only to a span with its time and its category.
            common = {"cat": LOOP, "name": touch.message, "id": number, "bp": "e"}
            for phase, (where, end) in (("s", earlier), ("f", (pid, touch))):
                place = {"ph": phase, "pid": where, "tid": where, "ts": _micros(end.time, origin)}
                yield common | place | {"args": {"request": request}}


def _micros(moment: float, origin: float) -> int:
    """Whole, or a viewer's rounding makes neighbours overlap, and it drops one of them."""
    return round((moment - origin) * 1e6)
