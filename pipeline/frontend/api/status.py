"""What `GET /` and `GET /status` say about the server."""

from collections import Counter, defaultdict

from msgspec.structs import replace
from starlette.routing import Route

from pipeline import VERSION
from pipeline.config import Settings
from pipeline.frontend.api.common.chat import Json
from pipeline.frontend.http.bodies import MAX_BODY_BYTES
from pipeline.frontend.requests.engine_client import EngineClient
from pipeline.frontend.routing.registry import ModelRegistry
from pipeline.machine import GIB
from pipeline.messages.status import ProcessStatus, Status


def describe_server(registry: ModelRegistry, settings: Settings, routes: list[Route]) -> Json:
    """Returns the body of `GET /`, with the first loaded model. /v1/models lists them all."""
    first = next(iter(registry.serving.values()), None)
    details = _describe_engine(first) if first else {"model": None, "limits": {}}
    details["limits"] |= {
        "max_body_bytes": MAX_BODY_BYTES,
        "requests_per_minute": settings.requests_per_minute,
        "tokens_per_minute": settings.tokens_per_minute,
        "memory_limit_gb": settings.memory_limit_gb,
    }
    paths = ((route.methods or set(), route.path_format) for route in routes)
    return {
        "name": "neuron-pipeline",
        "version": VERSION,
        "status": registry.state,
        **details,
        "routes": [f"{verb} {path}" for verbs, path in paths for verb in sorted(verbs - {"HEAD"})],
    }


def describe_status(registry: ModelRegistry, with_totals: bool) -> Json:
    status = registry.supervisor.status
    processes = status.processes if with_totals else list(map(_without_tokens, status.processes))
    load: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for process in processes:
        if process.load:
            load[process.role].update(process.load)
    models = [describe_model(status, name) for name in status.models]
    running = {"processes": processes, "supervisor": status.supervisor}
    return {"status": registry.state, "models": models, **running, "load": load}


def _without_tokens(process: ProcessStatus) -> ProcessStatus:
    load = {name: value for name, value in process.load.items() if not name.endswith("_tokens")}
    return replace(process, load=load)


def describe_model(status: Status, name: str) -> Json:
    model = status.models[name]
    replicas = status.instances[model.serving].replicas if model.serving else []
    return {
        "name": name,
        "state": model.state,
        "replicas": [replica.state for replica in replicas],
        "memory_gb": round(model.memory / GIB, 3),
    }


def _describe_engine(engine: EngineClient) -> Json:
    model, settings = engine.model, engine.settings
    return {
        "model": model.names[0],
        "system_fingerprint": engine.fingerprint,
        "tool_format": model.chat_format.family,
        "device": settings.device,
        "limits": {
            "max_model_len": engine.capacity.max_model_len,
            "max_num_seqs": engine.capacity.max_num_seqs,
            "max_queue": settings.max_queue,
            "request_timeout": settings.request_timeout,
        },
    }
