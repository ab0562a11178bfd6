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
from pipeline.engine_proc.backends.cuda.logprobs import GpuLogprobs
from pipeline.engine_proc.backends.cuda.sampler import GpuSamples, SampleInput
from pipeline.engine_proc.backends.inputs import make_inputs
from pipeline.engine_proc.backends.torch_profile import TorchProfile
from pipeline.engine_proc.scheduling.request import IN_FLIGHT, Chunk, Request, Result
from pipeline.messages.control import SetProfiling
from pipeline.messages.outputs import TokenLogprobs
from pipeline.messages.passes import PassInputs
from pipeline.planning.limits import Limits


@dataclass
class _Step:
    chunks: list[Chunk]
    marks: list[stream.Mark]  # before and after the pass, and before and after the draws
    rows: dict[Request, int] = field(default_factory=dict)  # each one's first in `logits`
    logits: Tensor = field(default_factory=Tensor)
    prompt_scores: list[GpuLogprobs] = field(default_factory=list)
    samples: GpuSamples | None = None


class CudaBackend(Backend):
    def __init__(
        self, limits: Limits, device: CudaDevice, share: Callable[[PassInputs], None] | None = None
    ) -> None:
        """`share` gives a pass to the other ranks."""
        self.limits = limits
        self._device, self._share = device, share
        self._steps: deque[_Step] = deque()
        self._clock, self._torch_profile = DeviceClock(), TorchProfile()
        self._rows = self._padding = 0

    def stats(self) -> dict[str, int]:
        rows = {"token_rows": self._rows, "padding_rows": self._padding}
        return self._clock.stats(enqueued=bool(self._steps)) | rows

    def set_profiling(self, message: SetProfiling) -> None:
        self._torch_profile.ask(message.torch)

    def forward(self, chunks: list[Chunk]) -> None:
        self._torch_profile.before_step()
        inputs, rows, samples = self._inputs(chunks)
        if self._share:
            self._share(inputs)
        step, first = _Step(chunks, [stream.Mark()], rows), 0
        scored = [(chunk.request, position) for chunk in chunks for position in chunk.scored]
        for logits in self._device.run(inputs):
            if not first:
                step.logits = logits[:samples]
            start, first = max(first, samples), first + len(logits)
            if these := scored[start - samples : first - samples]:
                tokens = stream.upload(np.array([each.tokens[at + 1] for each, at in these]))
                alternatives = [each.sampling.logprobs or 0 for each, _ in these]
                step.prompt_scores.append(GpuLogprobs(logits[-len(these) :], tokens, alternatives))
        step.marks.append(stream.Mark())
        self._steps.append(step)
        size = self._device.size_for(len(inputs.token_ids))
        self._rows, self._padding = self._rows + size, self._padding + size - len(inputs.token_ids)

    def sample(self, chunks: list[Chunk]) -> None:
        step, sample_inputs = self._steps[-1], []
        step.marks.append(stream.Mark())
        for chunk in chunks:
            if chunk.samples:
                sample_inputs.append(
                    SampleInput(request := chunk.request, row := step.rows[request])
                )
                if chunk.drafts and request.wants_only_a_token:
                    sample_inputs += [
                        SampleInput(request, row + n, n) for n in range(1, chunk.drafts + 1)
                    ]
        if sample_inputs:
            step.samples = GpuSamples(step.logits, sample_inputs, self._device.sampled)
        step.marks.append(stream.Mark())

    def wait(self) -> list[Result]:
        step = self._steps.popleft()
        before, after, sampling, sampled = step.marks
        with self._clock.host_waiting():
            sampled.wait()
        start = max(before.set_at, self._clock.busy_until)
        busy = before.seconds_to(after) + sampling.seconds_to(sampled)
        self._clock.record(start, min(start + busy, time.monotonic()))
        known = step.samples.read() if step.samples else {}
        scores = (score for part in step.prompt_scores for score in part.read())
        results = []
        for chunk in step.chunks:
            if chunk.drafts:
                result = chunk.check_drafts(partial(self._draft_result, step, known, chunk.request))
            else:
                result = known[step.rows[chunk.request]] if chunk.samples else Result()
            results.append(_with_scores(result, chunk, scores) if chunk.scored else result)
        return results

    def _inputs(self, chunks: list[Chunk]) -> tuple[PassInputs, dict[Request, int], int]:
        """The rows to draw from come first. Returns each request's first, and their number."""
        inputs, rows, end = make_inputs(chunks, self.limits), {}, 0
        to_sample, to_score = list[int](), list[int]()
        for chunk in chunks:
            end += len(chunk.tokens)
            if chunk.tokens[-1] == IN_FLIGHT:
                inputs.token_ids[end - 1] = -1 - self._steps[-1].rows[chunk.request]
            if chunk.samples:
                rows[chunk.request] = len(to_sample)
                to_sample += range(end - 1 - chunk.drafts, end)
            if chunk.scored:
                to_score += [end + position - chunk.end for position in chunk.scored]
        if to_score:
            inputs.output_rows = to_sample + to_score
        return inputs, rows, len(to_sample)

    def _draft_result(
        self, step: _Step, known: dict[int, Result], request: Request, index: int
    ) -> Result:
        """Penalties and masks depend on the guesses before, so such rows are drawn one by one."""
        if (row := step.rows[request] + index) in known:
            return known[row]
        samples = GpuSamples(step.logits, [SampleInput(request, row)], self._device.sampled)
        stream.Mark().wait()
        return samples.read()[row]


def _with_scores(result: Result, chunk: Chunk, scores: Iterator[TokenLogprobs | None]) -> Result:
    own = [next(scores) for _ in chunk.scored]
    finite = [score for score in own if score]
    if len(finite) < len(own):
        return Result(failure="not_finite")
    return replace(result, scores=[*finite, *result.scores])
