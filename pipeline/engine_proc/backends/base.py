"""What the engine asks of a device."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from pipeline.engine_proc.request import Chunk, Result
from pipeline.messages import Message
from pipeline.sizing.limits import Limits


class Backend(Protocol):
    """Steps run in order. The first two calls may only enqueue their work, or may block."""

    limits: Limits

    def forward(self, chunks: list[Chunk]) -> None:
        """Computes and stores the chunks' KV. Block tables must be read before this returns."""

    def sample(self, chunks: list[Chunk]) -> None:
        """Draws from the logits of the latest `forward`."""

    def wait(self) -> list[Result]:
        """The oldest step's results, one for each chunk."""

    def load(self) -> dict[str, int]:
        """Gauges for /status."""


class Team(NamedTuple):
    """The other ranks, where ranks are processes."""

    meeting_file: str
    names: list[str]
    send: Callable[[str, Message], None]

    def tell(self, message: Message) -> None:
        for name in self.names:
            self.send(name, message)
