"""One timeline of all the processes."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from pipeline.telemetry.summary import summarize
from tests.support.server import (
    CHAT,
    COMPLETIONS,
    ROOT,
    Launched,
    eventually,
    free_port,
    strict_json,
)

PROFILE = "/admin/profile"
SECRET = [{"role": "user", "content": "xyzzy"}]
LONG_CHAT = [{"role": "user", "content": "word " * 50_000}]


@pytest.fixture(scope="module")
def server(smollm):
    flags = ["--device", "fake", "--fake-step-ms", 10, "--admin-key", "admin"]
    with Launched(smollm, *flags, "--frontend-workers", 2) as launched:
        yield launched.ready("admin")


@contextmanager
def recording(server, query=""):
    """Yields the trace, which is filled in when the block ends."""
    trace = {}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.request, "POST", f"{PROFILE}?seconds=100{query}")
        time.sleep(0.5)
        try:
            yield trace
            time.sleep(0.1)
        finally:
            assert server.request("DELETE", PROFILE)[0] == 200
        status, raw = reply.result()
    assert status == 200, raw
    trace |= strict_json(raw)


@contextmanager
def repeating(work, clients):
    def repeat():
        while not done.is_set():
            work()

    done = threading.Event()
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


def events(trace, phase, **wanted):
    return [x for x in trace["traceEvents"] if x.items() >= (wanted | {"ph": phase}).items()]


def roles(trace):
    return {each["pid"]: each["role"] for each in trace["otherData"]["processes"]}


def flows(trace):
    """Returns each flow as (sender's role, receiver's role, message). Each end begins a span."""
    found, ends = [], {each["id"]: each for each in events(trace, "f")}
    for start in sorted(events(trace, "s"), key=lambda each: each["ts"]):
        end = ends.pop(start["id"])
        assert start["ts"] <= end["ts"]
        for each in (start, end):
            spans = events(trace, "X", pid=each["pid"], tid=each["tid"])
            assert any((x["ts"], x["cat"]) == (each["ts"], each["cat"]) for x in spans)
        found.append((roles(trace)[start["pid"]], roles(trace)[end["pid"]], start["name"]))
    assert not ends
    return found


def assert_spans_nest(trace):
    """Perfetto drops a span that crosses another on its track."""
    open_until = defaultdict(list)
    for span in sorted(events(trace, "X"), key=lambda each: (each["ts"], -each["dur"])):
        ends, end = open_until[span["pid"], span["tid"]], span["ts"] + span["dur"]
        while ends and ends[-1] <= span["ts"]:
            ends.pop()
        assert not ends or end <= ends[-1], span
        ends.append(end)


def command(*arguments, key="admin", cwd=None, program="launch.py"):
    environment = os.environ | {"PIPELINE_ADMIN_KEY": key}
    words = [sys.executable, ROOT / program, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment, cwd=cwd)


def test_a_request_is_followed_through_every_process_on_one_clock(server):
    with recording(server) as trace:
        text = server.text(messages=SECRET, max_tokens=5)
    status = server.get("/status")
    listed = {x["pid"]: x["role"] for x in (*status["processes"], status["supervisor"])}
    assert roles(trace) == listed
    assert listed[server.process.pid] == "supervisor"
    assert {each["pid"] for each in events(trace, "X")} == listed.keys()
    assert trace["otherData"]["notes"] == []
    assert_spans_nest(trace)
    assert list(dict.fromkeys(flows(trace))) == [
        ("frontend", "tokenizer", "Tokenize"),
        ("tokenizer", "tokenizer", "Tokenized"),
        ("tokenizer", "frontend", "Tokenized"),
        ("frontend", "frontend", "Submit"),
        ("frontend", "engine", "Submit"),
        ("engine", "engine", "StepOutput"),
        ("engine", "detokenizer", "StepOutput"),
        ("detokenizer", "detokenizer", "Deltas"),
        ("detokenizer", "frontend", "Deltas"),
    ]
    assert [x["name"] for x in events(trace, "b")] == [
        CHAT,
        "tokenize",
        "queue",
        "prefill",
        "decode",
    ]
    passes, idle = (events(trace, "X", cat="device", name=name) for name in ("pass", "idle"))
    assert [each["dur"] for each in passes] == pytest.approx([10_000] * 5, abs=1)
    assert idle[0]["ts"] + idle[0]["dur"] == passes[0]["ts"]
    [begin], [end] = (events(trace, phase, name=CHAT) for phase in "be")
    assert begin["ts"] < passes[0]["ts"] < passes[-1]["ts"] + 10_000 < end["ts"]
    assert not any(word in json.dumps(trace) for word in ("xyzzy", text))


@pytest.mark.slow
def test_a_crash_is_on_the_timeline_with_both_engines(server):
    with ThreadPoolExecutor(1) as pool, recording(server) as trace:
        reply = pool.submit(server.text, prompt="Hi", max_tokens=150)
        eventually(lambda: server.load("engine", "running"))
        time.sleep(0.3)
        server.kill("engine")
        reply.result()
    engines = [pid for pid, role in roles(trace).items() if role == "engine"]
    assert [bool(events(trace, "X", pid=pid, name="pass")) for pid in engines] == [True, True]
    assert trace["otherData"]["notes"] == ["engine-0 ended, so its last spans are missing."]


@pytest.mark.slow
def test_the_summary_names_the_stage_that_is_saturated(server):
    def conclusion(work):
        with repeating(work, 4):
            time.sleep(0.3)
            return summarize(server.request("POST", f"{PROFILE}?seconds=1")[1]).splitlines()[-1]

    assert conclusion(lambda: time.sleep(0.1)).startswith("No bottleneck")
    words = conclusion(lambda: server.post("/v1/messages/count_tokens", messages=LONG_CHAT))
    assert words.startswith("Bottleneck: tokenizer-0, ")
    assert "engine" not in words
    assert conclusion(lambda: server.text(prompt="Hi")).startswith(
        "Bottleneck: the device of engine-0"
    )


@pytest.mark.parametrize(
    "query", ["seconds=0", "seconds=nan", "seconds=3601", "seconds=x", "second=1", "torch=true"]
)
def test_a_bad_option_is_named(server, query):
    status, raw = server.request("POST", f"{PROFILE}?{query}")
    assert (status, query.partition("=")[0] in strict_json(raw)["error"]["message"]) == (400, True)


def test_one_profile_runs_at_a_time_and_ends_when_its_client_leaves(server):
    def status():
        return server.request("POST", f"{PROFILE}?seconds=0.01")[0]

    assert server.exchange("POST", PROFILE)[0] == 401
    assert server.request("POST", PROFILE, {"seconds": 1})[0] == 400
    with server.open_socket(f"{PROFILE}?seconds=1000"):
        time.sleep(0.5)
        assert status() == 409
    eventually(lambda: status() == 200)


def test_the_command_prints_each_process_and_takes_a_flame_graph(server, tmp_path):
    with repeating(lambda: server.text(prompt="Hi"), 2):
        done = command(
            "profile", "--url", server.url, "--seconds", 1, "--flame", "engine", cwd=tmp_path
        )
    assert (done.returncode, done.stderr) == (0, "")
    trace = json.loads((tmp_path / "trace.json").read_text())
    rows = {int(line.split()[1]) for line in done.stdout.splitlines()[1:8] if line[0] != " "}
    assert rows == roles(trace).keys()
    assert "Bottleneck: the device of engine-0" in done.stdout
    assert (
        "fake/backend.py" in (tmp_path / f"trace-engine-{server.pids()['engine']}.svg").read_text()
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--admin-key", "wrong"], "PIPELINE_ADMIN_KEY"),
        (["--url", "127.0.0.1"], "give a form like"),
        (["--url", "http://127.0.0.1:{free}"], "cannot reach"),
        (["--seconds", "-1"], "seconds"),
        (["--flame", "rank"], "no such process"),
        (["--output", "absent/trace.json"], "cannot write"),
    ],
)
def test_the_command_fails_in_one_line(server, tmp_path, flags, cause):
    flags = [flag.format(free=free_port()) for flag in flags]
    done = command("profile", "--url", server.url, *flags, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.slow
def test_the_benchmark_profiles_the_server_that_it_starts(smollm, tmp_path):
    flags = ["--model-dir", smollm, "--workload", "single", "--runs", 1, "--profile", "--json", "-"]
    flags += ["--", "--device", "fake", "--fake-step-ms", 3]
    done = command(*flags, key="", cwd=tmp_path, program="bench/throughput.py")
    assert json.loads(done.stdout)["results"][0]["failed"] == 0
    assert "top spans" in done.stderr
    assert "request id=" not in done.stderr
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert len(events(trace, "b", name=COMPLETIONS)) == 3


def test_torchs_operators_lie_within_the_passes_of_an_engine_with_ranks(gemma, launch):
    flags = ["--static-shapes", "--tensor-parallel-size", 2, "--admin-key", "admin"]
    flags += ["--prefill-buckets", 8, "--batch-buckets", 1, "--max-model-len", 64]
    server = launch(gemma[0], *flags).ready("admin")
    with recording(server, "&torch=true") as trace:
        server.text(prompt=[5, 6], max_tokens=12, ignore_eos=True)
    assert "rank" in roles(trace).values()
    passes = events(trace, "X", name="pass")
    products = events(trace, "X", name="aten::linear", pid=server.pids()["engine"])
    within = [sum(x["ts"] < y["ts"] < x["ts"] + x["dur"] for y in products) for x in passes]
    assert [count > 0 for count in within] == [True] * 8 + [False] * 4
    assert_spans_nest(trace)
    assert server.log.count("Traceback") == 0


@pytest.mark.slow
def test_a_failure_of_torchs_profiler_is_a_note_and_harms_no_request(gemma, launch):
    server = launch(gemma[0], "--static-shapes", "--admin-key", "admin").ready("admin")
    psutil.Process(engine := server.pids()["engine"]).rlimit(psutil.RLIMIT_FSIZE, (8192, 8192))
    with recording(server, "&torch=true") as trace:
        server.text(prompt=[5, 6], max_tokens=12, ignore_eos=True)
    [note] = trace["otherData"]["notes"]
    assert note.startswith("engine-0: torch's profiler failed")
    assert server.pids()["engine"] == engine


@pytest.mark.slow
def test_steps_that_outlast_the_profile_are_not_taken_for_idleness(smollm, launch):
    server = launch(smollm, "--device", "fake", "--fake-step-ms", 1500, "--admin-key", "admin")
    with server.ready("admin").open_socket(COMPLETIONS, prompt="Hi", max_tokens=99):
        eventually(lambda: server.load("engine", "running"))
        for seconds, conclusion in ((0.2, "engine-0, in a long step"), (2.5, "the device of")):
            raw = server.request("POST", f"{PROFILE}?seconds={seconds}")[1]
            assert f"Bottleneck: {conclusion}" in summarize(raw)
            assert sum(x["dur"] for x in events(strict_json(raw), "X", name="idle")) < 300_000


@pytest.mark.slow
def test_open_requests_show_their_present_stage_and_a_dead_frontend_frees_the_profiler(
    smollm, launch
):
    flags = ["--fake-step-ms", 10, "--max-num-seqs", 1, "--admin-key", "admin"]
    server, body = launch(smollm, "--device", "fake", *flags).ready("admin"), {"max_tokens": 8000}
    with ExitStack() as links:
        for _ in range(3):
            links.enter_context(server.open_socket(COMPLETIONS, prompt="Hi", **body))
        eventually(lambda: server.load("engine", "waiting") == 2)
        trace = strict_json(server.request("POST", f"{PROFILE}?seconds=0.2")[1])
        stages = sorted(each["name"] for each in events(trace, "b"))
        assert stages == [COMPLETIONS] * 3 + ["decode", "queue", "queue"]
        links.enter_context(server.open_socket(f"{PROFILE}?seconds=1000"))
        time.sleep(0.5)
        server.kill("frontend")
        eventually(lambda: server.request("POST", f"{PROFILE}?seconds=0.01")[0] == 200)


def test_a_drain_ends_a_profile_with_the_spans_so_far(server):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.request, "POST", f"{PROFILE}?seconds=100")
        time.sleep(0.5)
        server.process.terminate()
        assert strict_json(reply.result(20)[1])["traceEvents"]
    assert server.process.wait(20) == 0
