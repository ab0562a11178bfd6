"""`GET /metrics`. All of it is at hand in the frontend, so a scrape waits for no other process."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from pipeline.frontend.http.middleware import Observer
from pipeline.frontend.routing.registry import Switchboard
from pipeline.planning.limits import BLOCK_SIZE
from pipeline.telemetry import status_metrics


class Metrics(Collector):
    def __init__(self, board: Switchboard, observer: Observer) -> None:
        self._board = board
        self._observer = observer

    def collect(self) -> Iterator[Metric]:
        board, status = self._board, self._board.status
        occupancies = {name: served.occupancy for name, served in board.serving.items()}
        yield from status_metrics.server_readings(status, board.state)
        yield self._observer.http_requests.family(zeros=False)
        yield from board.meters.families()
        yield from status_metrics.model_readings(status, occupancies, BLOCK_SIZE)
        yield from status_metrics.engine_readings(status)
        yield from status_metrics.process_readings(status)

    def response(self) -> Response:
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4")
