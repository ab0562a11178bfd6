"""`compile`: builds the Neuron artifact that serving with the same flags would. Needs no chip."""

from pathlib import Path

from pipeline.checkpoint.families import read_architecture
from pipeline.config import Settings
from pipeline.engine_proc.backends.neuron.artifact import ensure_artifact
from pipeline.planning.neuron import make_plan
from pipeline.supervisor.models.resolve import for_neuron, place, require_sdk


def compile_model(settings: Settings, folder: Path) -> None:
    settings = for_neuron(settings)
    require_sdk()
    arch = read_architecture(folder, settings.rope_scaling)
    settings = place(settings, arch, here=False)
    model_file = ensure_artifact(settings, str(folder.absolute()), make_plan(settings, arch))
    print(f"Compiled for --tensor-parallel-size {settings.ranks}: {model_file.parent}")
