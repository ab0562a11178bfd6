"""The frontend, an engine and a detokenizer in one process, with any delays and any deaths."""

import asyncio
import itertools
import random
from collections import defaultdict, deque

import msgspec
import pytest

from pipeline.checkpoint.markup import Markup
from pipeline.checkpoint.model import read_model
from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.config import Settings
from pipeline.detok_proc.detokenizer import Detokenizer
from pipeline.engine_proc.backends.fake import FakeBackend
from pipeline.engine_proc.backends.fake_script import Reply, Script
from pipeline.engine_proc.engine import Engine
from pipeline.errors import RequestError
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.openai.requests import CompletionBody
from pipeline.frontend.suspicion import Suspicion
from pipeline.messages import Capacity, Replaced, Status
from pipeline.notes import Notes
from pipeline.stage import SUPERVISOR
from tests.support.engine import make_limits

BYTES = Vocabulary([bytes([n]) for n in range(256)], False, {})
# "é" in two bytes, so that characters are cut, and letters for stop strings.
CHOICES = [0xC3, 0xA9, *b"abc"]
POISON = {b"early": Reply([], "crash"), b"late": Reply(list(b"abcab"), "crash")}


class Pipeline:
    def __init__(self, model, chance):
        self.chance = chance
        self.wires = defaultdict(deque)  # each keeps its order, and none keeps pace with another
        self.names = {"engine": "engine", "detokenizer": "detokenizer"}
        self.partners, self.notes, self.serials = {}, {}, itertools.count()
        self.frontend = Dispatcher("f", Settings(model_dir="m"), model, self.send_from_frontend)
        self.stages = {"f": self.frontend}
        for role in self.names:
            self.start(role)
        self.announce()
        self.frontend.handle(self.wires[SUPERVISOR, "f"].pop())

    def send_from_frontend(self, to, message):
        self.wires["f", to].append(message)

    def start(self, role):
        name, notes = self.names[role], Notes()
        [partner] = set(self.names.values()) - {name}
        self.partners[name], self.notes[role] = partner, notes
        if role == "engine":
            limits = make_limits(40, block_size=4, max_num_seqs=4, max_steps_in_flight=2)
            backend = FakeBackend(limits, CHOICES, 0, Script(list(POISON.items()), BYTES.pieces))
            self.stages[name] = Engine(name, partner, backend, None, notes)
        else:
            self.stages[name] = Detokenizer(name, partner, BYTES, Markup(), notes)

    def announce(self):
        engine, detokenizer = self.names.values()
        paired = (self.partners[engine], self.partners[detokenizer]) == (detokenizer, engine)
        status = Status(
            capacity=Capacity(99, 4), tokenizers=["t"], engine=engine if paired else None
        )
        self.wires[SUPERVISOR, "f"].append(status)

    def kill(self, role, from_outside=True):
        dead, self.names[role] = self.names[role], f"{role}.{next(self.serials)}"
        del self.stages[dead]
        for (sender, _), wire in self.wires.items():
            while sender == dead and wire and self.chance.random() < 0.7:
                wire.pop()
        news = Replaced(role, dead, self.names[role], self.notes[role].read(), from_outside)
        for survivor in self.stages:
            self.wires[SUPERVISOR, survivor].append(news)
        self.start(role)
        self.announce()

    def moves(self):
        full = [
            key for key, wire in self.wires.items() if wire and key[1] in (*self.stages, SUPERVISOR)
        ]
        return full + [None] * self.stages[self.names["engine"]].busy

    def move(self, wire):
        actor = wire[1] if wire else self.names["engine"]
        if actor == SUPERVISOR:
            message = self.wires[wire].popleft()
            self.partners[message.process] = message.partner
            return self.announce()
        try:
            stage = self.stages[actor]
            outgoing = stage.handle(self.wires[wire].popleft()) if wire else stage.work()
        except RuntimeError:
            return self.kill("engine", from_outside=False)
        for to, message in outgoing or ():
            self.wires[actor, to].append(message)

    async def complete(self, body):
        try:
            async with self.frontend.generate(CompletionBody(**body).generation(), "key") as stream:
                return await stream.collect(), stream.usage().output_tokens
        except RequestError as error:
            return error.code

    async def run(self, bodies, kills):
        tasks, waiting = [], list(bodies)
        for _ in range(50_000):
            if waiting and self.chance.random() < 0.2:
                tasks.append(asyncio.create_task(self.complete(waiting.pop(0))))
            if kills and self.chance.random() < 0.02:
                self.kill(self.chance.choice(list(self.names)))
                kills -= 1
            await asyncio.sleep(0)
            if moves := self.moves():
                self.move(self.chance.choice(moves))
            elif not waiting and all(task.done() for task in tasks):
                return [task.result() for task in tasks]
        raise AssertionError("the pipeline is stuck")


@pytest.fixture(scope="module")
def model(sentencepiece):
    found = read_model(sentencepiece, "m", Settings(model_dir="m"))
    return msgspec.structs.replace(found, eos_token_ids=frozenset())


@pytest.mark.parametrize("poison", [None, *POISON])
def test_deaths_change_nothing_and_only_their_cause_fails(model, poison):
    for seed in range(60):
        chance = random.Random(seed)
        bodies = [
            {
                "prompt": chance.choices(b"xyz", k=chance.randint(1, 12)),
                "max_tokens": chance.randint(1, 25),
                "seed": chance.randrange(9),
                "n": chance.choice([1, 2]),
                "echo": chance.random() < 0.3,
                "stop": chance.choice([None, ["abc", "éé"]]),
            }
            for _ in range(6)
        ]
        expected = asyncio.run(Pipeline(model, chance).run(bodies, kills=0))
        if poison:
            place = chance.randrange(6)
            bodies.insert(place, {"prompt": list(poison), "n": chance.choice([1, 2])})
            expected.insert(place, "request_crashes_server")
        pipeline = Pipeline(model, chance)
        assert asyncio.run(pipeline.run(bodies, kills=0 if poison else 8)) == expected, seed
        assert pipeline.frontend.state == "ok"
        loads = [stage.load() for stage in pipeline.stages.values()]
        gauges = ("requests", "streams", "waiting", "running", "kv_blocks_used")
        assert not any(load.get(gauge) for load in loads for gauge in gauges), seed


def test_crashes_that_take_a_batch_make_it_smaller(model, monkeypatch):
    def forward(self, chunks, forward=FakeBackend.forward):
        if len(chunks) > 2:
            raise RuntimeError("out of memory")
        forward(self, chunks)

    bodies = [{"prompt": [n], "max_tokens": 60, "seed": n} for n in range(8)]
    expected = asyncio.run(Pipeline(model, random.Random(0)).run(bodies, kills=0))
    monkeypatch.setattr(FakeBackend, "forward", forward)
    for seed in range(10):
        pipeline = Pipeline(model, random.Random(seed))
        assert asyncio.run(pipeline.run(bodies, kills=0)) == expected
        assert 0 < next(pipeline.serials) <= 12


@pytest.mark.parametrize(
    ("deaths", "convicted_at"),
    [
        ([(5, 5, True)] * 9, 3),
        ([(5, 5, True, True)] * 20, 11),  # killed from outside
        ([(5, 5, False)] * 9, None),  # never alone
        ([(n, n, True) for n in range(9)], None),  # it gets on between deaths
        ([(-90 + 10 * n, 0, True) for n in range(9)], None),  # so does a long prompt
        ([(5, n, True) for n in range(5)], 3),  # what arrives before the crash varies
    ],
)
def test_who_is_convicted(deaths, convicted_at):
    suspicion = Suspicion()
    verdicts = []
    for position, delivered, alone, *from_outside in deaths:
        in_hand = dict.fromkeys("a" if alone else "ab", position)
        death = Replaced("engine", "old", "new", in_hand, *from_outside)
        verdicts.append(suspicion.convicts(death, position, delivered))
    assert (verdicts.index(True) if any(verdicts) else None) == convicted_at
