"""The process that traces and compiles. job.py starts it in a scratch folder."""

import logging
from pathlib import Path

import msgspec

from pipeline import logs
from pipeline.engine_proc.backends.inputs import make_batch
from pipeline.engine_proc.backends.neuron.job import (
    CAUSE_FILE,
    COMPILER_FLAGS,
    JOB_FILE,
    MODEL_FILE,
    WORK_FOLDER,
    Job,
)
from pipeline.engine_proc.backends.static.graph import StepGraph, graph_inputs
from pipeline.engine_proc.models.weights import Weights
from pipeline.errors import StartupError
from pipeline.ipc.stage import die_with_parent


def compile_job(job: Job, scratch: Path) -> None:
    from pipeline.engine_proc.backends.neuron import sdk

    plan = job.plan
    weights = Weights(job.model_folder, rank=0, ranks=plan.ranks)
    graph = StepGraph(
        sdk.NeuronOps(plan.dtype, plan.ranks, plan.format), weights, plan.architecture, plan.limits
    )
    examples = [graph_inputs(make_batch([], plan.limits, bucket)) for bucket in plan.limits.buckets]
    sdk.compile_graph(graph, examples, COMPILER_FLAGS, scratch / WORK_FOLDER, scratch / MODEL_FILE)


def main() -> None:
    die_with_parent()
    job = msgspec.json.decode(Path(JOB_FILE).read_bytes(), type=Job)
    logs.configure("compiler", job.log_level, job.log_format)
    logs.set_title("compiler")
    try:
        compile_job(job, Path.cwd())
    except StartupError as error:
        Path(CAUSE_FILE).write_text(str(error))
    except Exception as error:
        logging.exception("unexpected failure")
        Path(CAUSE_FILE).write_text(f"compilation failed: {error!r}"[:1000])


if __name__ == "__main__":
    main()
