"""The back end around every real device: it divides a step into passes, and samples on the host."""

import logging
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from pipeline.engine_proc.backends.base import Backend
from pipeline.engine_proc.backends.batch import check_batch, make_batch
from pipeline.engine_proc.guide import GrammarError
from pipeline.engine_proc.logits import Logits
from pipeline.engine_proc.models.ops import Batch
from pipeline.engine_proc.passes import Pass, Passes
from pipeline.engine_proc.request import Chunk, Request, Result
from pipeline.engine_proc.sampler import next_token, next_token_among, temperature_of
from pipeline.errors import StartupError
from pipeline.messages import Sampling, Score
from pipeline.sizing.limits import Limits

log = logging.getLogger(__name__)

Device = Callable[[Batch], Logits]


class HostBackend(Backend):
    """Every call blocks."""

    def __init__(
        self, limits: Limits, vocab_size: int, device: Device, rectangular: bool = True
    ) -> None:
        self.limits = limits
        self.rows: dict[Request, tuple[Logits, int]] = {}  # to draw from, for the latest step
        self._vocab_size = vocab_size
        self._device = device
        self._passes = Passes(limits.buckets, rectangular)
        self._scores: dict[Request, list[Score | None]] = {}
        self._results: list[Result] = []
        self._whole_rows = 0

    def load(self) -> dict[str, int]:
        fetches = {"draws_from_whole_rows": self._whole_rows} if self.limits.buckets else {}
        return self._passes.load() | fetches

    def forward(self, chunks: list[Chunk]) -> None:
        self.rows, self._scores = {}, defaultdict(list)
        for each in self._passes.split(chunks):
            logits, row = self._run(each), 0
            for chunk in each.chunks:
                request = chunk.request
                for offset, position in enumerate(chunk.scored):
                    token, alternatives = request.tokens[position + 1], request.sampling.logprobs
                    self._scores[request].append(
                        logits.score(row + offset, token, alternatives or 0)
                    )
                row += 1 if each.bucket else len(chunk.scored) + chunk.samples
                if chunk.samples:
                    self.rows[request] = logits, row - 1

    def sample(self, chunks: list[Chunk]) -> None:
        self._results = [self._result_or_failure(chunk) for chunk in chunks]

    def wait(self) -> list[Result]:
        return self._results

    def warm_up(self) -> None:
        """Runs every shape, so that none is compiled, or fails, at a request's expense."""
        request = Request("warm-up", [0], Sampling(max_tokens=1))
        request.block_tables = [[0] for _ in self.limits.groups]
        buckets = self.limits.buckets
        if buckets:
            log.info("warming up %d buckets: %s", len(buckets), " ".join(map(str, buckets)))
        for bucket in buckets or [None]:
            logits = self._run(Pass([Chunk(request, 0, [0], samples=True)], bucket))
            if not np.isfinite(logits.whole(0)).all():
                raise StartupError(
                    "the model's logits are not finite: check its weights and --dtype"
                )

    def _run(self, each: Pass) -> Logits:
        batch = make_batch(each.chunks, self.limits, each.bucket)
        if self.limits.buckets:
            check_batch(batch, self.limits, self._vocab_size)
        return self._device(batch)

    def _result_or_failure(self, chunk: Chunk) -> Result:
        try:
            return self._result(chunk)
        except GrammarError:
            return Result(failure="grammar")
        except Exception:  # if the device is at fault, the next pass will show it
            log.exception("could not draw a token for request %s", chunk.request.id)
            return Result(failure="error")

    def _result(self, chunk: Chunk) -> Result:
        request, token = chunk.request, None
        scores = self._scores.get(request, [])
        if chunk.samples:
            logits, row = self.rows[request]
            token = self._draw(logits, row, request)
            if token is None:
                return Result(failure="not_finite")
            if named := request.sampling.named_ids:
                scores.append(logits.score_named(row, token, named))
            elif request.sampling.logprobs is not None:
                scores.append(logits.score(row, token, request.sampling.logprobs))
        finite = [score for score in scores if score]
        return Result(token, finite, "not_finite" if len(finite) < len(scores) else None)

    def _draw(self, logits: Logits, row: int, request: Request) -> int | None:
        candidates = logits.candidates(row, temperature_of(request.sampling) or 1.0)
        if candidates and (token := next_token_among(candidates, request)) is not None:
            return token
        self._whole_rows += 1
        whole = logits.whole(row)
        return next_token(whole if request.sampling.logprobs is None else whole.copy(), request)
