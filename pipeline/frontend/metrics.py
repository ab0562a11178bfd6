"""`GET /metrics`. All of it is at hand in the frontend, so a scrape waits for no other process."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from pipeline.frontend.observer import Observer
from pipeline.frontend.switchboard import Switchboard
from pipeline.sizing.limits import BLOCK_SIZE
from pipeline.telemetry import readings


class Metrics(Collector):
    def __init__(self, board: Switchboard, observer: Observer) -> None:
        self._board = board
        self._observer = observer

    def collect(self) -> Iterator[Metric]:
        board, status = self._board, self._board.status
        occupancies = {name: served.occupancy for name, served in board.serving.items()}
        yield from readings.server_readings(status, board.state)
        yield self._observer.http_requests.family(zeros=False)
        yield from board.meters.families()
        yield from readings.model_readings(status, occupancies, BLOCK_SIZE)
        yield from readings.engine_readings(status)
        yield from readings.process_readings(status)

    def response(self) -> Response:
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4")
