"""Enqueues each step while the one before it runs. Only tokens and scores come back to the host."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from pipeline.engine_proc.backends.base import Backend, DeviceClock
from pipeline.engine_proc.backends.cuda import stream
from pipeline.engine_proc.backends.cuda.device import CudaDevice
from pipeline.engine_proc.backends.cuda.logprobs import Scores
from pipeline.engine_proc.backends.cuda.sampler import Draws, Wish
from pipeline.engine_proc.backends.inputs import make_inputs
from pipeline.engine_proc.backends.torch_profile import TorchProfile
from pipeline.engine_proc.scheduling.request import IN_FLIGHT, Chunk, Request, Result
from pipeline.messages.control import Watch
from pipeline.messages.outputs import Score
from pipeline.messages.passes import Inputs
from pipeline.planning.limits import Limits


@dataclass
class _Step:
    chunks: list[Chunk]
    marks: list[stream.Mark]  # before and after the pass, and before and after the draws
    rows: dict[Request, int] = field(default_factory=dict)  # each one's first in `logits`
    logits: Tensor = field(default_factory=Tensor)
    prompt_scores: list[Scores] = field(default_factory=list)
    draws: Draws | None = None


class CudaBackend(Backend):
    def __init__(
        self, limits: Limits, device: CudaDevice, share: Callable[[Inputs], None] | None = None
    ) -> None:
        """`share` gives a pass to the other ranks."""
        self.limits = limits
        self._device, self._share = device, share
        self._steps: deque[_Step] = deque()
        self._clock, self._torch_profile = DeviceClock(), TorchProfile()
        self._rows = self._padding = 0

    def load(self) -> dict[str, int]:
        rows = {"token_rows": self._rows, "padding_rows": self._padding}
        return self._clock.load(enqueued=bool(self._steps)) | rows

    def watch(self, watch: Watch) -> None:
        self._torch_profile.ask(watch.torch)

    def forward(self, chunks: list[Chunk]) -> None:
        self._torch_profile.before_step()
        inputs, rows, draws = self._inputs(chunks)
        if self._share:
            self._share(inputs)
        step, first = _Step(chunks, [stream.Mark()], rows), 0
        scored = [(chunk.request, position) for chunk in chunks for position in chunk.scored]
        for logits in self._device.run(inputs):
            if not first:
                step.logits = logits[:draws]
            start, first = max(first, draws), first + len(logits)
            if these := scored[start - draws : first - draws]:
                tokens = stream.upload(np.array([each.tokens[at + 1] for each, at in these]))
                alternatives = [each.sampling.logprobs or 0 for each, _ in these]
                step.prompt_scores.append(Scores(logits[-len(these) :], tokens, alternatives))
        step.marks.append(stream.Mark())
        self._steps.append(step)
        size = self._device.size_for(len(inputs.token_ids))
        self._rows, self._padding = self._rows + size, self._padding + size - len(inputs.token_ids)

    def sample(self, chunks: list[Chunk]) -> None:
        step, wishes = self._steps[-1], []
        step.marks.append(stream.Mark())
        for chunk in chunks:
            if chunk.samples:
                wishes.append(Wish(request := chunk.request, row := step.rows[request]))
                if chunk.drafts and request.wants_only_a_token:
                    wishes += [Wish(request, row + n, n) for n in range(1, chunk.drafts + 1)]
        if wishes:
            step.draws = Draws(step.logits, wishes, self._device.drawn)
        step.marks.append(stream.Mark())

    def wait(self) -> list[Result]:
        step = self._steps.popleft()
        before, after, drawing, drawn = step.marks
        with self._clock.host_waiting():
            drawn.wait()
        start = max(before.set_at, self._clock.busy_until)
        busy = before.seconds_to(after) + drawing.seconds_to(drawn)
        self._clock.record(start, min(start + busy, time.monotonic()))
        known = step.draws.read() if step.draws else {}
        scores = (score for part in step.prompt_scores for score in part.read())
        results = []
        for chunk in step.chunks:
            if chunk.drafts:
                result = chunk.check_drafts(partial(self._draft_result, step, known, chunk.request))
            else:
                result = known[step.rows[chunk.request]] if chunk.samples else Result()
            results.append(_with_scores(result, chunk, scores) if chunk.scored else result)
        return results

    def _inputs(self, chunks: list[Chunk]) -> tuple[Inputs, dict[Request, int], int]:
        """The rows to draw from come first. Returns each request's first, and their number."""
        inputs, rows, end = make_inputs(chunks, self.limits), {}, 0
        to_draw, to_score = list[int](), list[int]()
        for chunk in chunks:
            end += len(chunk.tokens)
            if chunk.tokens[-1] == IN_FLIGHT:
                inputs.token_ids[end - 1] = -1 - self._steps[-1].rows[chunk.request]
            if chunk.samples:
                rows[chunk.request] = len(to_draw)
                to_draw += range(end - 1 - chunk.drafts, end)
            if chunk.scored:
                to_score += [end + position - chunk.end for position in chunk.scored]
        if to_score:
            inputs.output_rows = to_draw + to_score
        return inputs, rows, len(to_draw)

    def _draft_result(
        self, step: _Step, known: dict[int, Result], request: Request, index: int
    ) -> Result:
        """Penalties and masks depend on the guesses before, so such rows are drawn one by one."""
        if (row := step.rows[request] + index) in known:
            return known[row]
        draws = Draws(step.logits, [Wish(request, row)], self._device.drawn)
        stream.Mark().wait()
        return draws.read()[row]


def _with_scores(result: Result, chunk: Chunk, scores: Iterator[Score | None]) -> Result:
    own = [next(scores) for _ in chunk.scored]
    finite = [score for score in own if score]
    if len(finite) < len(own):
        return Result(failure="not_finite")
    return replace(result, scores=[*finite, *result.scores])
