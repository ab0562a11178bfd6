"""Reads a trace: how busy each process was, with what, and which of them is the bottleneck."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pipeline.telemetry.spans import DEVICE, LOOP, SILENT, TORCH
from pipeline.telemetry.trace import ProcessUsage, TraceMetadata

SATURATED = 0.8
TOP_SPANS = 3
SHORTEST_SECONDS = 0.01  # a share of a shorter time says nothing


class _Event(Struct, gc=False):
    ph: str
    pid: int
    name: str
    cat: str = ""
    ts: float = 0.0
    dur: float = 0.0


class _Trace(Struct, rename="camel"):
    trace_events: list[_Event]
    other_data: TraceMetadata


class Utilization(NamedTuple):
    """How busy a process was, in shares of the time for which it was recorded."""

    process: ProcessUsage
    cpu: float
    busy: float
    device: float
    spans: dict[str, float]  # self time, without nested spans, largest first


def summarize(raw: bytes) -> str:
    """Returns a trace's summary as text."""
    trace = msgspec.json.decode(raw, type=_Trace)
    metadata, usages = trace.other_data, _utilizations(trace)
    lines = [f"{'process':<16}{'pid':>8}{'CPU':>6}{'busy':>6}  top spans"]
    for usage in usages:
        name, pid = usage.process.name, usage.process.pid
        top = ", ".join(f"{x} {share:.1%}" for x, share in list(usage.spans.items())[:TOP_SPANS])
        lines.append(f"{name:<16}{pid:>8}{usage.cpu:>6.0%}{usage.busy:>6.0%}  {top}")
        if usage.process.role == "engine":
            lines.append(f"{'  its device':<30}{usage.device:>6.0%}")
    return "\n".join([*lines, "", *metadata.notes, _conclusion(usages)])


def _utilizations(trace: _Trace) -> list[Utilization]:
    tracks = defaultdict(list)
    for event in trace.trace_events:
        if event.ph == "X":
            tracks[event.pid, event.cat].append(event)
    usages = []
    for process in trace.other_data.processes:
        spans = _self_seconds(tracks[process.pid, LOOP])
        seconds = process.seconds - spans.pop(TORCH, 0) or 1.0  # the profiler is no bottleneck
        # An event loop also works where no span can be put, in uvicorn and between awaits.
        unspanned = process.runnable_seconds - sum(spans.values()) + spans.get(SILENT, 0)
        if process.role == "frontend" and unspanned > 0:
            spans["HTTP"] = unspanned
        shares = {x: spans[x] / seconds for x in sorted(spans, key=spans.__getitem__, reverse=True)}
        device = _self_seconds(tracks[process.pid, DEVICE])["pass"] / seconds
        cpu = process.cpu_seconds / max(process.answered_seconds, SHORTEST_SECONDS)
        usages.append(Utilization(process, cpu, sum(shares.values()), device, shares))
    return usages


def _self_seconds(events: list[_Event]) -> defaultdict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    enclosing: list[_Event] = []
    for event in events:
        while enclosing and enclosing[-1].ts + enclosing[-1].dur <= event.ts:
            enclosing.pop()
        seconds[event.name] += event.dur / 1e6
        if enclosing:
            seconds[enclosing[-1].name] -= event.dur / 1e6
        enclosing.append(event)
    return seconds


def _conclusion(usages: list[Utilization]) -> str:
    stages = [each for each in usages if each.process.role not in ("rank", "supervisor")]
    stages.sort(key=lambda each: -each.busy)
    if saturated := [each for each in stages if each.busy >= SATURATED]:
        return f"Bottleneck: {'; '.join(map(_describe, saturated))}."
    return f"No bottleneck: every stage has time to spare. The busiest is {_describe(stages[0])}."


def _describe(usage: Utilization) -> str:
    name, silent = usage.process.name, usage.spans.get(SILENT, 0)
    if silent > usage.busy / 2:
        return f"{name}, in a long step or frozen for {silent:.0%} of the time"
    if usage.process.role != "engine":
        return f"{name}, {usage.busy:.0%} busy"
    if usage.device >= SATURATED * (usage.busy - silent):
        return f"the device of {name}, {usage.device:.0%} busy"
    return f"the host work of {name}, {usage.busy:.0%} busy with its device at {usage.device:.0%}"
