"""Reads a trace: how busy each process was, with what, and which of them is the bottleneck."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pipeline.telemetry.spans import DEVICE, LOOP, SILENT, TORCH
from pipeline.telemetry.trace import About, Use

SATURATED = 0.8
TOP_SPANS = 3
SHORTEST_SECONDS = 0.01  # a share of less says nothing


class _Event(Struct, gc=False):
    ph: str
    pid: int
    name: str
    cat: str = ""
    ts: float = 0.0
    dur: float = 0.0


class _Trace(Struct, rename="camel"):
    trace_events: list[_Event]
    other_data: About


class ProcessLoad(NamedTuple):
    """In shares of the time for which the process was recorded."""

    process: Use
    cpu: float
    busy: float
    device: float
    spans: dict[str, float]  # each without those inside it, largest first


def summarize(raw: bytes) -> str:
    trace = msgspec.json.decode(raw, type=_Trace)
    about, loads = trace.other_data, _loads(trace)
    lines = [f"{'process':<16}{'pid':>8}{'CPU':>6}{'busy':>6}  top spans"]
    for load in loads:
        name, pid = load.process.name, load.process.pid
        top = ", ".join(f"{x} {share:.1%}" for x, share in list(load.spans.items())[:TOP_SPANS])
        lines.append(f"{name:<16}{pid:>8}{load.cpu:>6.0%}{load.busy:>6.0%}  {top}")
        if load.process.role == "engine":
            lines.append(f"{'  its device':<30}{load.device:>6.0%}")
    return "\n".join([*lines, "", *about.notes, _verdict(loads)])


def _loads(trace: _Trace) -> list[ProcessLoad]:
    tracks = defaultdict(list)
    for event in trace.trace_events:
        if event.ph == "X":
            tracks[event.pid, event.cat].append(event)
    loads = []
    for process in trace.other_data.processes:
        spans = _own_seconds(tracks[process.pid, LOOP])
        seconds = process.seconds - spans.pop(TORCH, 0) or 1.0  # the profiler is no bottleneck
        # An event loop also works where no span can be put, in uvicorn and between awaits.
        unspanned = process.runnable_seconds - sum(spans.values()) + spans.get(SILENT, 0)
        if process.role == "frontend" and unspanned > 0:
            spans["HTTP"] = unspanned
        shares = {x: spans[x] / seconds for x in sorted(spans, key=spans.__getitem__, reverse=True)}
        device = _own_seconds(tracks[process.pid, DEVICE])["pass"] / seconds
        cpu = process.cpu_seconds / max(process.answered_seconds, SHORTEST_SECONDS)
        loads.append(ProcessLoad(process, cpu, sum(shares.values()), device, shares))
    return loads


def _own_seconds(events: list[_Event]) -> defaultdict[str, float]:
    own: defaultdict[str, float] = defaultdict(float)
    enclosing: list[_Event] = []
    for event in events:
        while enclosing and enclosing[-1].ts + enclosing[-1].dur <= event.ts:
            enclosing.pop()
        own[event.name] += event.dur / 1e6
        if enclosing:
            own[enclosing[-1].name] -= event.dur / 1e6
        enclosing.append(event)
    return own


def _verdict(loads: list[ProcessLoad]) -> str:
    stages = [each for each in loads if each.process.role not in ("rank", "supervisor")]
    stages.sort(key=lambda each: -each.busy)
    if saturated := [each for each in stages if each.busy >= SATURATED]:
        return f"Bottleneck: {'; '.join(map(_describe, saturated))}."
    return f"No bottleneck: every stage has time to spare. The busiest is {_describe(stages[0])}."


def _describe(load: ProcessLoad) -> str:
    name, silent = load.process.name, load.spans.get(SILENT, 0)
    if silent > load.busy / 2:
        return f"{name}, in a long step or frozen for {silent:.0%} of the time"
    if load.process.role != "engine":
        return f"{name}, {load.busy:.0%} busy"
    if load.device >= SATURATED * (load.busy - silent):
        return f"the device of {name}, {load.device:.0%} busy"
    return f"the host work of {name}, {load.busy:.0%} busy with its device at {load.device:.0%}"
