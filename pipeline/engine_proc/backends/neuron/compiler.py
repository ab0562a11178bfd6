"""The process that traces and compiles. job.py starts it in a scratch folder."""

import logging
from pathlib import Path

import msgspec

from pipeline import logs
from pipeline.engine_proc.backends.inputs import make_batch
from pipeline.engine_proc.backends.neuron import job
from pipeline.engine_proc.backends.static.graph import StepGraph, graph_inputs
from pipeline.engine_proc.models.weights import Weights
from pipeline.errors import StartupError
from pipeline.subprocesses import die_with_parent


def _compile(model_folder: str, plan: job.NeuronPlan) -> None:
    from pipeline.engine_proc.backends.neuron import sdk

    weights = Weights(model_folder, rank=0, ranks=plan.ranks)
    ops = sdk.NeuronOps(plan.dtype, plan.ranks, plan.format)
    graph = StepGraph(ops, weights, plan.architecture, plan.limits)
    examples = [graph_inputs(make_batch([], plan.limits, bucket)) for bucket in plan.limits.buckets]
    work, target = Path.cwd() / job.WORK_FOLDER, Path.cwd() / job.MODEL_FILE
    sdk.compile_graph(graph, examples, job.COMPILER_FLAGS, work, target)


def main() -> None:
    die_with_parent()
    args = msgspec.json.decode(Path(job.JOB_FILE).read_bytes(), type=job.Job)
    logs.configure("compiler", args.log_level, args.log_format)
    logs.set_title("compiler")
    try:
        _compile(args.model_folder, args.plan)
    except StartupError as error:
        Path(job.CAUSE_FILE).write_text(str(error))
    except Exception as error:
        logging.exception("unexpected failure")
        Path(job.CAUSE_FILE).write_text(f"compilation failed: {error!r}"[:1000])


if __name__ == "__main__":
    main()
