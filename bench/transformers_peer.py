"""Compare this server on a GPU, over HTTP, with transformers' `generate` in this process.

Both hold the model at once, so give the server a --kv-cache-gb that leaves room.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from common import comparison, local_server
from common.http_target import HttpTarget
from common.workloads import RequestResult, Workload
from pipeline.checkpoint.download import locate_model


class Transformers:
    """A benchmark target that calls transformers' `generate`."""

    name = "transformers"

    def __init__(self, folder: Path, device: str) -> None:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        self._model = loaded.to(device)
        self._model.generation_config.eos_token_id = None

    def run(self, workload: Workload, seed: int, done: Callable[[], object]) -> list[RequestResult]:
        """Runs the requests in static batches of `workload.concurrency`, without streaming."""
        if workload.constrained or workload.rate:
            raise SystemExit("transformers takes no schema and no --rate")
        options: dict[str, Any] = {"do_sample": bool(workload.temperature)}
        if workload.temperature:
            options |= {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        traces, prompts = [], torch.tensor(workload.prompts(seed), device=self._model.device)
        for batch in torch.split(prompts, workload.concurrency):
            trace = RequestResult(time.perf_counter(), prompt_tokens=batch.shape[1])
            output = self._model.generate(
                batch,
                attention_mask=torch.ones_like(batch),
                max_new_tokens=workload.output_tokens,
                **options,
            ).cpu()
            trace.ended, trace.output_tokens = time.perf_counter(), output.shape[1] - batch.shape[1]
            for _ in batch:
                traces.append(trace)
                done()
        return traces


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="for both")
    local_server.add_arguments(parser)
    comparison.add_arguments(parser)
    arguments = parser.parse_args()
    model_dir = arguments.model_dir or local_server.DEFAULT_MODEL
    flags = ["--device", arguments.device, *arguments.flags]
    with local_server.local_server(model_dir, flags) as server:
        baseline = Transformers(locate_model(model_dir), arguments.device)
        return comparison.compare([HttpTarget(server.url), baseline], arguments)


if __name__ == "__main__":
    raise SystemExit(main())
