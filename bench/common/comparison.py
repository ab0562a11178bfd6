"""Runs workloads against one target, or against two in turn, and reports."""

import argparse
import dataclasses
import json
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from common.report import Figures, summarize_run, summarize_runs, table
from common.workloads import NAMED, WARM_UP, Trace, Workload


class Target(Protocol):
    name: str

    def run(self, workload: Workload, seed: int, done: Callable[[], object]) -> list[Trace]:
        """Calls `done` as each request ends."""


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def length(text: str) -> int:
    return 0 if text == "0" else count(text)


def rate(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def writable(path: str) -> str:
    """Checked now, so that a long run is not lost to a typo."""
    if path != "-" and (os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK)):
        raise ValueError
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", nargs="+", choices=NAMED, help="default: single and batch")
    add("--runs", type=count, default=3, help="runs of each; medians are reported (default: 3)")
    add("--seed", type=int, help="default: a new one, so that earlier prompts are not cached")
    add(
        "--json",
        type=writable,
        metavar="FILE",
        help="also write the figures as JSON; - is standard output",
    )
    group = parser.add_argument_group("a custom workload", "These alter --workload, or batch.")
    arrivals = group.add_mutually_exclusive_group()
    arrivals.add_argument("--concurrency", type=count, help="requests open at once")
    arrivals.add_argument("--rate", type=rate, help="requests per second, as a Poisson process")
    for flag in ("--requests", "--prompt-tokens", "--output-tokens"):
        group.add_argument(flag, type=count)
    group.add_argument("--shared-tokens", type=length, help="a common prefix, before the prompt")
    group.add_argument("--temperature", type=float)
    group.add_argument("--top-p", type=float)


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    names = [field.name for field in dataclasses.fields(Workload)]
    changes = {name: value for name in names if (value := vars(arguments).get(name)) is not None}
    if not changes:
        return [NAMED[name] for name in arguments.workload or ("single", "batch")]
    if (wide := arguments.concurrency) and changes.setdefault("requests", 2 * wide) < wide:
        raise SystemExit("--requests is less than --concurrency, which could never be reached")
    bases = arguments.workload or ["batch"]
    return [dataclasses.replace(NAMED[base], name=f"custom {base}", **changes) for base in bases]


def compare(
    targets: Sequence[Target],
    arguments: argparse.Namespace,
    around_runs: AbstractContextManager[None] | None = None,
) -> int:
    """Prints the report, and returns the exit status: 1 if any request failed."""
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    workloads = chosen_workloads(arguments)
    for target in targets:
        target.run(WARM_UP, seed, lambda: None)
    with around_runs or nullcontext():
        results: list[Figures] = [
            result
            for workload in workloads
            for result in _alternate(targets, workload, range(seed, seed + arguments.runs))
        ]
        print(table(results), file=sys.stderr if arguments.json == "-" else sys.stdout)
        _write_json(arguments.json, seed, results)
    return int(any(result["failed"] for result in results))


def _write_json(path: str | None, seed: int, results: list[Figures]) -> None:
    document = json.dumps({"version": 1, "seed": seed, "results": results}, indent=2)
    if path == "-":
        print(document)
    elif path:
        Path(path).write_text(document + "\n")


def _alternate(targets: Sequence[Target], workload: Workload, seeds: range) -> list[Figures]:
    """In turn, so that a noisy spell on the machine falls on both sides."""
    runs: list[list[Figures]] = [[] for _ in targets]
    total = workload.requests * len(seeds) * len(targets)
    with tqdm(total=total, desc=workload.name, unit="request", mininterval=0.5) as progress:
        for seed in seeds:
            for target, its_runs in zip(targets, runs, strict=True):
                its_runs.append(summarize_run(target.run(workload, seed, progress.update)))
    results: list[Figures] = [
        {"workload": dataclasses.asdict(workload), "target": target.name} | summarize_runs(its_runs)
        for target, its_runs in zip(targets, runs, strict=True)
    ]
    if len(results) == 2 and (peer := results[1]["output_tokens_per_s"]):
        results[0]["ratio"] = results[0]["output_tokens_per_s"] / peer
    return results
