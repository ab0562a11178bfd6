"""A tensor-parallel rank other than the first. It runs each pass that the engine sends it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from pipeline.engine_proc.backends import build_cache
from pipeline.engine_proc.backends.collectives import Gloo
from pipeline.engine_proc.backends.cpu.start import Plan, load_device
from pipeline.engine_proc.models.weights import Weights
from pipeline.ipc.stage import SUPERVISOR, Assignment, Outgoing, Stage, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToRank
from pipeline.messages.passes import Inputs, Load
from pipeline.planning.limits import Limits


class Rank(Stage[ToRank]):
    _device: Callable[[Inputs], object]

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def handle(self, message: ToRank) -> Outgoing:
        match message:
            case Load(plan):
                self._device = self._load(plan)
                return [(SUPERVISOR, Ready(self._assignment.name))]
            case Inputs():
                self._device(message)
        return ()

    def _load(self, plan: msgspec.Raw) -> Callable[[Inputs], object]:
        assignment = self._assignment
        settings, model = assignment.settings, assignment.model
        rank = 1 + assignment.peers["rank"].index(assignment.name)
        if settings.device == "cuda":
            from pipeline.engine_proc.backends.cuda import start

            limits = msgspec.msgpack.decode(plan, type=Limits)
            gpu = start.load_device(settings, model, limits, assignment.meeting_file, rank)
            # The first rank keeps the logits.
            return lambda inputs: deque(gpu.run(inputs), maxlen=0)
        ranks = Gloo(assignment.meeting_file, rank, settings.ranks)
        weights = Weights(model.folder, settings.dtype, rank, settings.ranks)
        return load_device(
            model.architecture, weights, msgspec.msgpack.decode(plan, type=Plan), ranks
        )


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    build_cache.fall_back_to(assignment.socket_folder)
    serve(Rank(assignment), mailbox, assignment.name)


if __name__ == "__main__":
    run_child(ToRank, main)
