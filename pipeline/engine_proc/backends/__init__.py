"""Back ends: what runs a step."""

from pipeline.config import Settings
from pipeline.engine_proc.backends.base import Backend, WorkerGroup
from pipeline.planning.model_info import ModelInfo


def create_backend(settings: Settings, model: ModelInfo, workers: WorkerGroup) -> Backend:
    """Imports only the one that is chosen: each needs libraries that the others do not."""
    if settings.device == "fake":
        from pipeline.engine_proc.backends.fake.backend import create_fake_backend

        return create_fake_backend(settings, model)
    if settings.device == "neuron":
        from pipeline.engine_proc.backends.neuron.start import create_neuron_backend

        return create_neuron_backend(settings, model)
    if settings.device == "cuda":
        from pipeline.engine_proc.backends.cuda import require_cuda

        require_cuda()
        from pipeline.engine_proc.backends.cuda.start import create_cuda_backend

        return create_cuda_backend(settings, model, workers)
    if settings.device == "xla":
        from pipeline.engine_proc.backends.xla import create_xla_backend

        return create_xla_backend(settings, model)

    from pipeline.engine_proc.backends.cpu.start import create_cpu_backend

    return create_cpu_backend(settings, model, workers)
