"""`GET /metrics`. The frontend has all the data, so a scrape waits for no other process."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from pipeline.frontend.http.middleware import MetricsMiddleware
from pipeline.frontend.routing.registry import ModelRegistry
from pipeline.planning.limits import BLOCK_SIZE
from pipeline.telemetry import status_metrics


@dataclass
class Metrics(Collector):
    """A Prometheus collector of all the server's metrics."""

    registry: ModelRegistry
    middleware: MetricsMiddleware

    def collect(self) -> Iterator[Metric]:
        registry, status = self.registry, self.registry.supervisor.status
        occupancies = {name: engine.occupancy for name, engine in registry.serving.items()}
        yield from status_metrics.server_metrics(status, registry.state)
        yield self.middleware.http_requests.family(zeros=False)
        yield from registry.request_metrics.families()
        yield from status_metrics.model_metrics(status, occupancies, BLOCK_SIZE)
        yield from status_metrics.engine_metrics(status)
        yield from status_metrics.process_metrics(status)

    def response(self) -> Response:
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4")
