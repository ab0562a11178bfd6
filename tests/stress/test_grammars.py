"""A costly constraint fails alone. Streams go on, no stage restarts, and its memory comes back."""

import json
import os
import select
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from pipeline.engine_proc.backends.fake.backend import FakeBackend
from pipeline.grammars import broker, client
from pipeline.messages.tokenize import Chat, Constraint, Tool
from tests.support.engine.harness import Driver, make_limits
from tests.support.server import COMPLETIONS, HI, Launched, eventually, is_gone, read_reply
from tests.support.text.tokenizer import answer, load_model, make_stage

# With this seed the fake device begins with "x". After "xy", the grammar would fail at once.
SEEDED = {"prompt": "a", "seed": 0}
SLOW_MASK = {"regex": "xy" + "a?" * 30000 + "b"}
SLOW_COMPILE = {
    "grammar": "start: T0\n" + "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(40)) + 'T40: "a"'
}
DEEP_RULES = {
    "grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000)) + 'r9000: "b"'
}
CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(9000)} | {"d9000": {"const": 1}}
DEEP_SCHEMA = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": CHAIN}


@pytest.fixture(scope="module")
def launched(smollm):
    flags = ["--device", "fake", "--fake-step-ms", 5, "--api-key", "one", "--api-key", "two"]
    with Launched(smollm, *flags) as server:
        yield server.ready("one")
        descendants = psutil.Process(server.process.pid).children(recursive=True)
    eventually(lambda: all(is_gone(each.pid) for each in descendants))


@pytest.fixture
def server(launched):
    assert launched.text(prompt="a", regex="ab") == "ab"
    yield launched
    assert (launched.restarts("tokenizer"), launched.restarts("engine")) == (0, 0)
    assert launched.health() == "ok"
    launched.assert_becomes_idle()
    eventually(lambda: max(map(memory, workers(launched))) < 250e6)


def workers(server, roles=("tokenizer", "engine")):
    """Returns each stage's broker, and then its workers."""
    stages = [psutil.Process(each["pid"]) for role in roles for each in server.processes(role)]
    return [each for stage in stages for each in stage.children(recursive=True)]


def memory(process):
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss
    return 0


@pytest.mark.parametrize("fields", [DEEP_RULES, {"json_schema": DEEP_SCHEMA}])
def test_a_crash_in_llguidance_is_a_400(server, fields):
    status, raw = server.request("POST", COMPLETIONS, {"prompt": "a"} | fields)
    assert (status, b"too long a chain" in raw) == (400, True), raw


def test_a_required_call_takes_even_a_schema_that_crashes_llguidance(smollm):
    chat = Chat(HI, [Tool("f", "", json.dumps(DEEP_SCHEMA))], must_call=True)
    grammar = answer(make_stage(smollm), chat, limit=10**6).grammar
    assert json.loads(grammar)["grammars"][1]["json_schema"].keys() == {"type", "x-guidance"}


def test_streams_go_on_during_a_slow_mask(server):
    engine = psutil.Process(server.pids()["engine"])
    before = memory(engine)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.request, "POST", COMPLETIONS, SEEDED | SLOW_MASK)
        eventually(lambda: max(map(memory, workers(server, ["engine"]))) > 130e6)
        assert server.text(prompt="a", max_tokens=10)
        assert len(server.text(prompt="a", regex="[0-9]{10}")) == 10
        assert not slow.done()
        assert slow.result()[0] == 400
    assert memory(engine) < before + 50e6


@pytest.mark.parametrize(("slow", "key"), [(SLOW_COMPILE, "two"), (SLOW_MASK, "one")])
def test_a_small_constraint_passes_slow_ones(server, slow, key):
    [(field, source)] = slow.items()
    # Different grammars, or they would share a worker.
    bodies = [SEEDED | {field: source + "\n" * number} for number in range(4)]
    with ExitStack() as stack:
        links = [stack.enter_context(server.open_socket(COMPLETIONS, **body)) for body in bodies]
        eventually(lambda: max(map(memory, workers(server))) > 110e6)
        status, _, raw = server.exchange("POST", COMPLETIONS, {"prompt": "a", "regex": "ab"}, key)
        assert (status, json.loads(raw)["choices"][0]["text"]) == (200, "ab")
        assert len(select.select(links, [], [], 0)[0]) < len(links)


@pytest.mark.parametrize("victims", [slice(0, 1), slice(1, None)], ids=["broker", "workers"])
def test_a_stream_outlives_its_broker_and_its_worker(server, victims):
    body = {"prompt": "a", "regex": "([a-f] [0-9] ){60}", "max_tokens": 300, "temperature": 0}
    expected = server.text(**body)
    with server.open_socket(COMPLETIONS, **body) as link:
        eventually(lambda: server.load("engine", "running"))
        descendants = workers(server, ["engine"])
        for each in descendants[victims]:
            os.kill(each.pid, signal.SIGKILL)
        status, _, raw = read_reply(link)
    assert (status, json.loads(raw)["choices"][0]["text"]) == (200, expected)
    eventually(lambda: all(is_gone(each.pid) for each in descendants[1:]))


@pytest.fixture
def lower_limit(tmp_path, monkeypatch):
    """Changes a constant in the brokers that the test starts."""

    def lower(name, value):
        assert hasattr(broker, name)
        source = f"from pipeline.grammars import broker\nbroker.{name} = {value}\n"
        (tmp_path / "sitecustomize.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return lower


def test_past_the_total_of_memory_the_largest_grammar_fails(smollm, lower_limit):
    lower_limit("TOTAL_MEMORY_BYTES", 20 << 20)
    stage = make_stage(smollm)
    large = Constraint("choice", json.dumps([f"choice {n} " * 20 for n in range(16384)]), "field")
    assert "too much memory" in answer(stage, Chat(HI), constraint=large).message
    assert answer(stage, Chat(HI), constraint=Constraint("regex", "a", "field")).grammar


def test_more_grammars_than_workers_give_the_same_tokens(smollm, lower_limit):
    def run():
        driver = Driver(FakeBackend(make_limits(), range(300, 900)), load_model(smollm))
        for id in "abc":
            driver.submit(id, [5], 12, grammar=f"start: /([d-z]+{id} )+/")
        while driver.engine.busy:
            driver.step()
        return [driver.tokens(id) for id in "abc"]

    expected = run()
    lower_limit("MAX_WORKERS", 1)
    assert (run(), list(map(len, expected))) == (expected, [12, 12, 12])


def both_stages(folder):
    """Returns a function that gives each stage a constraint, and returns how each answered."""
    stage = make_stage(folder)
    driver = Driver(FakeBackend(make_limits(), range(300, 900)), load_model(folder))

    def ask(id):
        driver.submit(id, [5], 3, grammar="start: /[a-z ]+/")
        while driver.engine.busy:
            driver.step()
        checked = answer(stage, Chat(HI), constraint=Constraint("regex", "a", "field"))
        return getattr(checked, "status", 200), driver.outputs[id][-1].finish

    return ask


def test_a_frozen_broker_is_replaced(smollm, monkeypatch, caplog):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 1.5)
    others, ask = psutil.Process().children(), both_stages(smollm)
    assert ask("before") == (200, "length")
    brokers = [each for each in psutil.Process().children() if each not in others]
    for each in brokers:
        each.suspend()
    assert ask("after") == (200, "length")
    assert [is_gone(each.pid) for each in brokers] == [True, True]
    assert caplog.text.count("was silent") == 2


def test_a_busy_broker_is_not_taken_for_frozen(smollm, monkeypatch, caplog):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 1.5)
    slow = Constraint("grammar", SLOW_COMPILE["grammar"], "field")
    assert answer(make_stage(smollm), Chat(HI), constraint=slow).status == 400
    assert "was silent" not in caplog.text


def test_a_broker_that_ends_while_loading_is_the_servers_fault(smollm, lower_limit, caplog):
    lower_limit("Broker", None)
    assert both_stages(smollm)("id") == (500, "error")
    assert caplog.text.count("broker ended before its first answer") == 2


def test_a_changed_tokenizer_is_the_servers_fault_until_it_is_restored(smollm, tmp_path, caplog):
    folder = shutil.copytree(smollm, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    ask, file = both_stages(folder), folder / "tokenizer.json"
    original = file.read_bytes()
    file.write_bytes(original + b" ")
    assert ask("changed") == (500, "error")
    assert caplog.text.count("have changed since they were loaded: tokenizer.json") == 2
    file.write_bytes(original)
    assert ask("restored") == (200, "length")
