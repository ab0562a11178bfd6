"""`GET /metrics`. The frontend has all the data, so a scrape waits for no other process."""

from types import SimpleNamespace

from prometheus_client import generate_latest
from starlette.responses import Response

from pipeline.frontend.routing.registry import ModelRegistry
from pipeline.planning.limits import BLOCK_SIZE
from pipeline.telemetry import status_metrics
from pipeline.telemetry.request_metrics import Counter


def metrics_response(registry: ModelRegistry, http_requests: Counter) -> Response:
    """Returns every metric, in Prometheus's text format."""
    status = registry.supervisor.status
    occupancies = {name: engine.occupancy for name, engine in registry.serving.items()}
    families = [
        *status_metrics.server_metrics(status, registry.state),
        http_requests.family(zeros=False),
        *registry.request_metrics.families(),
        *status_metrics.model_metrics(status, occupancies, BLOCK_SIZE),
        *status_metrics.engine_metrics(status),
        *status_metrics.process_metrics(status),
    ]
    text = generate_latest(SimpleNamespace(collect=lambda: families))
    return Response(text, media_type="text/plain; version=0.0.4")
