"""Runs workloads against one target, or alternately against two, and prints the report."""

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
from common.workloads import NAMED, WARM_UP, RequestResult, Workload


class Target(Protocol):
    """A server or library that can run a workload."""

    name: str

    def run(self, workload: Workload, seed: int, done: Callable[[], object]) -> list[RequestResult]:
        """Returns a trace of each request, and calls `done` as each one ends."""


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def non_negative_int(text: str) -> int:
    return 0 if text == "0" else positive_int(text)


def positive_float(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def writable(path: str) -> str:
    """Returns the path if it is writable, so that a typo does not cost a long run."""
    if path != "-" and (os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK)):
        raise ValueError
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", nargs="+", choices=NAMED, help="default: single and batch")
    add("--runs", type=positive_int, default=3, help="medians are reported (default: 3 runs)")
    add("--seed", type=int, help="default: a new one, so that earlier prompts are not cached")
    add(
        "--json",
        type=writable,
        metavar="FILE",
        help="also write the figures as JSON; - is standard output",
    )
    group = parser.add_argument_group("a custom workload", "These alter --workload, or batch.")
    arrivals = group.add_mutually_exclusive_group()
    arrivals.add_argument("--concurrency", type=positive_int, help="requests open at once")
    arrivals.add_argument("--rate", type=positive_float, help="Poisson arrivals per second")
    for flag in ("--requests", "--prompt-tokens", "--output-tokens"):
        group.add_argument(flag, type=positive_int)
    group.add_argument("--shared-tokens", type=non_negative_int, help="a prefix for all prompts")
    group.add_argument("--temperature", type=float)
    group.add_argument("--top-p", type=float)


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    """Returns the workloads named by --workload, with any custom flags applied."""
    names = [field.name for field in dataclasses.fields(Workload)]
    changes = {name: value for name in names if (value := vars(arguments).get(name)) is not None}
    if not changes:
        return [NAMED[name] for name in arguments.workload or ("single", "batch")]
    concurrency = arguments.concurrency
    if concurrency and changes.setdefault("requests", 2 * concurrency) < concurrency:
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
    """Returns each target's summary. Runs alternate, so that machine noise affects both."""
    runs: list[list[Figures]] = [[] for _ in targets]
    total = workload.requests * len(seeds) * len(targets)
    with tqdm(total=total, desc=workload.name, unit="request", mininterval=0.5) as progress:
        for seed in seeds:
            for target, summaries in zip(targets, runs, strict=True):
                summaries.append(summarize_run(target.run(workload, seed, progress.update)))
    results: list[Figures] = [
        {"workload": dataclasses.asdict(workload), "target": target.name} | summarize_runs(each)
        for target, each in zip(targets, runs, strict=True)
    ]
    if len(results) == 2 and (baseline := results[1]["output_tokens_per_s"]):
        results[0]["ratio"] = results[0]["output_tokens_per_s"] / baseline
    return results
