"""What `GET /` says about the server."""

from starlette.routing import Route

from pipeline import VERSION
from pipeline.config import Settings
from pipeline.frontend.chat import Json
from pipeline.frontend.dispatcher import Dispatcher
from pipeline.frontend.http import MAX_BODY_BYTES


def describe(dispatcher: Dispatcher, settings: Settings, routes: list[Route]) -> Json:
    model, capacity = dispatcher.model, dispatcher.status.capacity
    paths = ((route.methods or set(), route.path_format) for route in routes)
    return {
        "name": "neuron-pipeline",
        "version": VERSION,
        "status": dispatcher.state,
        "model": model.names[0],
        "system_fingerprint": model.fingerprint,
        "tool_format": model.markup.family,
        "device": settings.device,
        "limits": {
            "max_model_len": capacity and capacity.max_model_len,
            "max_num_seqs": capacity and capacity.max_num_seqs,
            "max_queue": settings.max_queue,
            "max_body_bytes": MAX_BODY_BYTES,
            "request_timeout": settings.request_timeout,
            "requests_per_minute": settings.requests_per_minute,
            "tokens_per_minute": settings.tokens_per_minute,
        },
        "routes": [f"{verb} {path}" for verbs, path in paths for verb in sorted(verbs - {"HEAD"})],
    }
