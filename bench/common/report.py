"""Summarizes request traces as throughput and latency figures, and formats them."""

import statistics
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from common.workloads import RequestResult

Figures = dict[str, Any]

COLUMNS = {
    "out tok/s": "output_tokens_per_s",
    "in tok/s": "input_tokens_per_s",
    "TTFT p50 ms": "first_token_p50_ms",
    "TTFT p99 ms": "first_token_p99_ms",
    "ITL p50 ms": "gap_p50_ms",
    "ITL p99 ms": "gap_p99_ms",
}


def summarize_run(traces: list[RequestResult]) -> Figures:
    """Returns one run's figures. A failed request adds its time to the rates, but no tokens."""
    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    good = [trace for trace in traces if not trace.error]
    ttfts = [trace.arrivals[0] - trace.sent for trace in good if trace.arrivals]
    gaps = [later - earlier for trace in good for earlier, later in pairwise(trace.arrivals)]
    return {
        "requests": len(traces),
        "failed": len(traces) - len(good),
        "errors": dict(Counter(trace.error for trace in traces if trace.error)),
        "seconds": seconds,
        "output_tokens": sum(trace.output_tokens for trace in good),
        "cached_tokens": sum(trace.cached_tokens for trace in good),
        "output_tokens_per_s": sum(trace.output_tokens for trace in good) / seconds,
        "input_tokens_per_s": sum(trace.prompt_tokens for trace in good) / seconds,
    } | {
        f"{name}_p{rank}_ms": 1000 * float(np.percentile(times, rank)) if times else None
        for name, times in (("first_token", ttfts), ("gap", gaps))
        for rank in (50, 99)
    }


def summarize_runs(runs: list[Figures]) -> Figures:
    """Returns the medians of the runs' figures, and their total request counts."""
    summary: Figures = {count: sum(run[count] for run in runs) for count in ("requests", "failed")}
    for key in COLUMNS.values():
        values = [run[key] for run in runs if run[key] is not None]
        summary[key] = statistics.median(values) if values else None
    return summary | {"runs": runs}


def table(results: list[Figures]) -> str:
    """Returns the results as aligned text, followed by the causes of any failures."""
    rows, notes = [["workload", "target", "failed", *COLUMNS, "ratio"]], []
    for result in results:
        name, ratio = result["workload"]["name"], result.get("ratio")
        rows.append(
            [name, result["target"], f"{result['failed']}/{result['requests']}"]
            + ["-" if result[key] is None else f"{result[key]:.1f}" for key in COLUMNS.values()]
            + [f"{ratio:.2f}x" if ratio is not None else "-"]
        )
        errors = sum((Counter(run["errors"]) for run in result["runs"]), Counter[str]())
        notes += [f"{name}, {result['target']}: {n} failed: {why}" for why, n in errors.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join(lines + notes)
