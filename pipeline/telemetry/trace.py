"""Merges every process's spans into one trace, in Chrome's JSON format."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import msgspec
from msgspec import Struct

from pipeline.messages.base import Role
from pipeline.telemetry.spans import DEVICE, LOOP, REQUEST, SILENT, MessageEvent, Span, SpanBatch

FORMAT_VERSION = 1
MAX_PROFILE_SECONDS = 3600
FIRST_TRACK = 2**30  # past any real thread's id
ROLES = (*get_args(Role), "supervisor")

Event = dict[str, Any]


@dataclass(eq=False)
class ProfiledProcess:
    """A process in a running profile, with the encoded batches that it has sent."""

    name: str
    role: str
    pid: int
    model: str | None = None
    asked_at: float = field(default_factory=time.monotonic)
    frozen: bool = False  # it lives, and did not answer when the profile ended
    batches: list[bytes] = field(default_factory=list)
    complete: bool = False


class ProcessUsage(Struct):
    """One process's times in a trace. Its CPU time covers only the time in which it answered."""

    name: str
    role: str
    pid: int
    model: str | None
    seconds: float
    answered_seconds: float
    cpu_seconds: float
    runnable_seconds: float


class TraceMetadata(Struct):
    """A trace's `otherData`."""

    version: int
    seconds: float
    processes: list[ProcessUsage]
    notes: list[str]  # on what is missing


def build_trace(
    processes: list[ProfiledProcess], start: float, end: float, notes: list[str]
) -> bytes:
    events: list[Event] = []
    metadata = TraceMetadata(FORMAT_VERSION, end - start, [], notes)
    renamed: dict[str, str] = {}
    messages, tids = [], itertools.count(FIRST_TRACK)
    for process in sorted(processes, key=lambda each: ROLES.index(each.role)):
        batches = [msgspec.msgpack.decode(each, type=SpanBatch) for each in process.batches]
        first = process.asked_at
        since, until = (batches[0].since, batches[-1].until) if batches else (first, first)
        last = max(until, end) if process.frozen else until
        spans = _within([span for batch in batches for span in batch.spans], since, until)
        if process.role == "engine":
            spans += _idle_gaps(spans, since, until)
        spans += [Span(SILENT, LOOP, first, since), Span(SILENT, LOOP, until, last)]
        name = f"{process.name} ({process.model})" if process.model else process.name
        header, position = {"ph": "M", "pid": process.pid}, len(metadata.processes)
        events.append({**header, "name": "process_name", "args": {"name": name}})
        events.append({**header, "name": "process_sort_index", "args": {"sort_index": position}})
        events += _span_events(process.pid, _within(spans, first, last), start, tids)
        cpu = sum(x.cpu_seconds for x in batches), sum(x.runnable_seconds for x in batches)
        identity = process.name, process.role, process.pid, process.model
        metadata.processes.append(ProcessUsage(*identity, last - first, until - since, *cpu))
        for batch in batches:
            messages += [(process.pid, event) for event in batch.messages]
            renamed |= batch.renamed
            metadata.notes += [f"{process.name}: {note}" for note in batch.notes]
    events += _arrows(messages, renamed, start)
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": metadata}
    return msgspec.json.encode(trace)


def _idle_gaps(spans: list[Span], since: float, until: float) -> list[Span]:
    passes = [span for span in spans if span.track == DEVICE]
    ends, starts = [since, *(x.end for x in passes)], [*(x.start for x in passes), until]
    return [Span("idle", DEVICE, *gap) for gap in zip(ends, starts, strict=True)]


def _within(spans: list[Span], since: float, until: float) -> list[Span]:
    """Returns the spans clipped to the interval and sorted, outer spans first."""
    for span in spans:
        span.start, span.end = max(span.start, since), min(span.end, until)
    return sorted((x for x in spans if x.start < x.end), key=lambda x: (x.start, -x.end))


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
            timing = {"cat": span.track, "tid": tids[span.track], "dur": end - start}
            yield event | timing | {"ph": "X"}
    for track, tid in tids.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}}


def _arrows(
    messages: list[tuple[int, MessageEvent]], renamed: dict[str, str], origin: float
) -> Iterator[Event]:
    """Yields arrows from a message's sending to its handling, and on to the next message sent."""
    in_transit: dict[tuple[str, str, int | None], tuple[int, MessageEvent]] = {}
    handled: dict[tuple[str, int], tuple[int, MessageEvent]] = {}
    for number, (pid, event) in enumerate(sorted(messages, key=lambda each: each[1].time)):
        request, message = event.request, (event.request, event.message, event.token)
        if event.sent:
            earlier = handled.pop((request, pid), None)
            earlier = earlier or handled.pop((renamed.get(request, ""), pid), None)
            in_transit[message] = pid, event
        else:
            earlier = in_transit.pop(message, None)
            handled[request, pid] = pid, event
        if earlier:
            # Chromium binds an arrow only to a span with its time and its category.
            common = {"cat": LOOP, "name": event.message, "id": number, "bp": "e"}
            for phase, (where, end) in (("s", earlier), ("f", (pid, event))):
                position = {"pid": where, "tid": where, "ts": _micros(end.time, origin)}
                yield {**common, "ph": phase, **position, "args": {"request": request}}


def _micros(moment: float, origin: float) -> int:
    """Returns whole microseconds. A viewer's rounding makes spans overlap, and it drops one."""
    return round((moment - origin) * 1e6)
