"""The socket between a client and its broker, or between a broker and a worker."""

import select
import socket
from contextlib import suppress

import msgspec

HEADER_BYTES = 4  # bytes, for the length of a frame
HEARTBEAT = b""  # a frame that the broker sends when it has loaded, and while it has jobs
HEARTBEAT_SECONDS = 0.5


class Channel:
    """Frames over one end of a socket pair. ZeroMQ has threads, so a fork could not use it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False  # by the other end
        self.unsent, self._unread = bytearray(), bytearray()

    def send(self, message: msgspec.Struct | bytes) -> None:
        """Queues a message, or a frame that was received, until `flush`."""
        frame = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        self.unsent += len(frame).to_bytes(HEADER_BYTES)
        self.unsent += frame

    def flush(self) -> None:
        """Writes all that is queued, or for a non-blocking socket, as much as fits."""
        with suppress(BlockingIOError, ConnectionError):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> list[bytes]:
        """The whole frames that have arrived. Never blocks."""
        unread, frames = self._unread, []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self.socket.recv(1 << 16, socket.MSG_DONTWAIT):
                    unread += data
            self.closed = True
        while len(unread) >= (end := HEADER_BYTES + int.from_bytes(unread[:HEADER_BYTES])):
            frames.append(bytes(unread[HEADER_BYTES:end]))
            del unread[:end]
        return frames


def wait(channels: list[Channel], seconds: float | None) -> None:
    """Until one of them can be read or flushed, or for this long."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    poller.poll(None if seconds is None else max(seconds, 0) * 1000)
