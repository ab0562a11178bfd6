"""Measure what prompts, the host, events, sampling and profiles cost, and what drafts gain."""

import argparse
import asyncio
import itertools
import json
import random
import secrets
import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from operator import truediv
from typing import Any

import numpy as np
import uvloop

from common import local_server
from common.http_target import HttpTarget
from common.local_server import LocalServer
from common.report import summarize_run
from common.streaming import checked, open_session, read_stream
from common.workloads import NAMED, TOKEN_IDS, RequestResult, Workload
from pipeline.commands.admin_client import AdminClient
from pipeline.supervisor.background import in_thread

Start = Callable[..., Any]  # a server with these further flags

PASSAGE = (
    "The harbour office opens at seven, an hour before the first ferry. Tickets for the islands "
    "are sold at the left window, and freight is booked at the right one. Passengers with bicycles "
    "should arrive twenty minutes early, because the racks are loaded before the cars. In winter "
    "the afternoon crossing depends on the wind, and the captain decides at noon. Refunds are paid "
    "only if a sailing is cancelled, never for a missed boat. Dogs travel free on the open deck."
)
# Each is prompts and a temperature. A prompt's first line keeps it out of the prefix cache.
TASKS = {
    "copies": ([f"Task {n}.\nRepeat this text exactly:\n\n{PASSAGE}" for n in range(9)], 0.0),
    "invents": ([f"Task {n}.\n{PASSAGE}\n\nWrite a story about a storm." for n in range(25)], 1.0),
}


def completion(rng: random.Random, prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
    prompt = rng.choices(TOKEN_IDS, k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}


def gaps(start: Start) -> None:
    async def run(server: LocalServer) -> list[RequestResult]:
        """Runs four streams beside one long prompt after another."""
        rng, url = random.Random(0), f"{server.url}/v1/completions"
        async with open_session() as session:
            bodies = [completion(rng, 64, 150) for _ in range(4)]
            streams = asyncio.gather(*(read_stream(session, url, body) for body in bodies))
            while not streams.done():
                checked([await read_stream(session, url, completion(rng, 1024, 1))])
            return checked(await streams)

    with start() as server:
        between = [b - a for trace in uvloop.run(run(server)) for a, b in pairwise(trace.arrivals)]
    median, p99 = 1000 * np.percentile(between, [50, 99])
    print(
        f"gaps in streams while 1,024-token prompts arrive: p50 {median:.0f} ms, p99 {p99:.0f} ms"
    )


def host(start: Start) -> None:
    async def run(server: LocalServer) -> list[float]:
        """Measures all that the engine does between one pass and the next, sockets included."""
        rng, url, samples = random.Random(0), f"{server.url}/v1/completions", []
        async with open_session() as session:
            bodies = [completion(rng, 8, 200) for _ in range(64)]
            streams = asyncio.gather(*(read_stream(session, url, body) for body in bodies))
            while not streams.done():
                if (gauges := await server.gauges(session, "engine"))["running"] == 64:
                    samples.append(gauges)
                await asyncio.sleep(1)
            checked(await streams)
        spent = samples[-1] - samples[0]
        return [spent[name] / spent["steps"] / 1000 for name in ("host_cpu_us", "device_idle_us")]

    with start() as server:
        work, idle = uvloop.run(run(server))
    print(f"a step with 64 running: {work:.2f} ms of host work, and the device idle {idle:.2f} ms")


def events(start: Start) -> None:
    with start("--device", "fake", "--fake-step-ms", "5") as server:
        rates = []
        for seed in range(3):
            before = uvloop.run(server.cpu_seconds())["frontend"]
            workload = Workload("events", 256, 256, 64, 1024)
            traces = checked(HttpTarget(server.url).run(workload, seed, lambda: None))
            seconds = uvloop.run(server.cpu_seconds())["frontend"] - before
            rates.append(sum(len(trace.arrivals) for trace in traces) / seconds)
        each = sum(len(x.arrivals) for x in traces) / sum(x.output_tokens for x in traces)
    print(f"{statistics.median(rates):,.0f} events per frontend CPU second, {each:.2f} a token")


def sampling(start: Start) -> None:
    """Alternates short runs, since the differences are smaller than the machine's drift."""
    rates: dict[str, list[float]] = {"batch": [], "sampled": [], "schema": []}
    with start() as server:
        target = HttpTarget(server.url)
        for seed in range(5):
            for name, samples in rates.items():
                workload = replace(NAMED[name], requests=NAMED[name].concurrency)
                traces = checked(target.run(workload, seed, lambda: None))
                samples.append(summarize_run(traces)["output_tokens_per_s"])
    for name in ("sampled", "schema"):
        ratio = statistics.median(map(truediv, rates[name], rates["batch"]))
        print(f"{name} beside batch: {ratio:.2f}x")


def drafts(start: Start) -> None:
    async def run(server: LocalServer, prompt: str, temperature: float) -> RequestResult:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 100}
        async with open_session() as session:
            url = f"{server.url}/v1/chat/completions"
            options = {"temperature": temperature, "seed": 0}
            return checked([await read_stream(session, url, body | options)])[0]

    async def counts(server: LocalServer) -> Any:
        await asyncio.sleep(0.6)  # the gauges lag
        async with open_session() as session:
            return await server.gauges(session, "engine")

    with start("--speculative", "ngram") as drafting, start() as plain:
        for task, (prompts, temperature) in TASKS.items():
            ratios, tokens, before = [], 0, uvloop.run(counts(drafting))
            for turn, prompt in enumerate(prompts):  # in pairs, and in either order, against noise
                order = (drafting, plain)[:: 1 if turn % 2 else -1]
                traces = {each: uvloop.run(run(each, prompt, temperature)) for each in order}
                ours, theirs = traces[drafting], traces[plain]
                if ours.texts != theirs.texts:
                    raise SystemExit("the drafts changed the output")
                ratios.append((theirs.ended - theirs.sent) / (ours.ended - ours.sent))
                tokens += ours.output_tokens
            spent = uvloop.run(counts(drafting)) - before
            print(
                f"a task that {task}: {statistics.median(ratios):.2f}x with drafts, of whose "
                f"{spent['draft_tokens']} tokens {spent['accepted_draft_tokens']} were right, "
                f"in {tokens} tokens of output"
            )


def profiles(start: Start) -> None:
    """Runs pairs in both orders. The fake device shows the cost where the host is the limit."""

    def rate(server: LocalServer, workload: Workload, seed: int, profiled: bool) -> float:
        admin = AdminClient(server.url, key)
        trace = profiled and in_thread(admin.call, "POST", "/admin/profile?seconds=600")
        traces = checked(HttpTarget(server.url).run(workload, seed, lambda: None))
        if trace:
            admin.call("DELETE", "/admin/profile")
            if notes := json.loads(trace.result())["otherData"]["notes"]:
                raise SystemExit(notes[0])
        return float(summarize_run(traces)["output_tokens_per_s"])

    key, seeds = secrets.token_hex(16), itertools.count()
    for flags, workload in (
        ([], replace(NAMED["single"], requests=1)),
        ([], replace(NAMED["batch"], requests=16, output_tokens=32)),
        (["--device", "fake"], Workload("64 streams in instant steps", 64, 64, 64, 512)),
    ):
        with start("--admin-key", key, *flags) as server:
            orders = ((True, False)[:: 1 if turn % 2 else -1] for turn in range(16))
            pairs = [{on: rate(server, workload, next(seeds), on) for on in x} for x in orders]
        ratio = statistics.median(pair[True] / pair[False] for pair in pairs)
        print(f"{workload.name}: {ratio:.2f}x while a profile runs")


MEASURES = {each.__name__: each for each in (gaps, host, events, sampling, drafts, profiles)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    local_server.add_arguments(parser)
    arguments = parser.parse_args()

    def start(*flags: str) -> Any:
        every = [*flags, "--log-level", "error", *arguments.flags]
        return local_server.local_server(arguments.model_dir, every)

    for name in arguments.measure:
        MEASURES[name](start)


if __name__ == "__main__":
    main()
