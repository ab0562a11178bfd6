"""A tensor-parallel rank other than the first. It runs each pass that the engine sends it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from pipeline.engine_proc.backends import build_cache
from pipeline.engine_proc.backends.collectives import Gloo
from pipeline.engine_proc.backends.cpu.start import CpuPlan, load_device
from pipeline.engine_proc.models.weights import Weights
from pipeline.ipc.stage import SUPERVISOR, Outgoing, ProcessArgs, Stage, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToRank
from pipeline.messages.passes import LoadModel, PassInputs
from pipeline.planning.limits import Limits


class Rank(Stage[ToRank]):
    _device: Callable[[PassInputs], object]

    def __init__(self, args: ProcessArgs) -> None:
        self._args = args

    def handle(self, message: ToRank) -> Outgoing:
        match message:
            case LoadModel(plan):
                self._device = self._load(plan)
                return [(SUPERVISOR, Ready(self._args.name))]
            case PassInputs():
                self._device(message)
        return ()

    def _load(self, plan: msgspec.Raw) -> Callable[[PassInputs], object]:
        args = self._args
        settings, model = args.settings, args.model
        rank = 1 + args.peers["rank"].index(args.name)
        if settings.device == "cuda":
            from pipeline.engine_proc.backends.cuda import start

            limits = msgspec.msgpack.decode(plan, type=Limits)
            gpu = start.load_device(settings, model, limits, args.rendezvous, rank)
            # The first rank keeps the logits.
            return lambda inputs: deque(gpu.run(inputs), maxlen=0)
        ranks = Gloo(args.rendezvous, rank, settings.ranks)
        weights = Weights(model.folder, settings.dtype, rank, settings.ranks)
        return load_device(
            model.architecture, weights, msgspec.msgpack.decode(plan, type=CpuPlan), ranks
        )


def main(args: ProcessArgs, mailbox: Mailbox[Any]) -> None:
    build_cache.fall_back_to(args.socket_folder)
    serve(Rank(args), mailbox, args.name)


if __name__ == "__main__":
    run_child(ToRank, main)
