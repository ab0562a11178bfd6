"""The messages between a stage, its broker and the workers, and the socket that carries them."""

import select
import socket
from contextlib import suppress

import msgspec

from pipeline.messages.base import Message, Reasoning
from pipeline.messages.tokenize import Chat, Constraint

HEADER = 4  # bytes, for the length of a frame
HEARTBEAT = b""  # a frame that the broker sends when it has loaded, and while it has jobs
HEARTBEAT_SECONDS = 0.5


class Check(Message):
    """Asks for the grammar of a reply. The answer is Checked."""

    id: str
    tenant: str
    constraint: Constraint | None
    chat: Chat | None
    reasoning: Reasoning
    only_strict_schemas: bool = False  # other tools then take any object as their arguments

    @property
    def loose_tools(self) -> bool:
        """Whether tools that are not strict are held to as much of their schemas as can be."""
        chat = self.chat
        if self.only_strict_schemas or not (chat and chat.must_call):
            return False
        return not all(tool.strict for tool in chat.tools)


class Open(Message):
    """Starts a matcher, and asks for the Mask that follows this output."""

    id: str
    tenant: str
    grammar: str
    stop_token_ids: frozenset[int]
    output: list[int]


class Advance(Message):
    """Gives a matcher more tokens, and asks for the Mask that follows them."""

    id: str
    tokens: list[int]


class Close(Message):
    """Ends a Check or a matcher. It has no answer."""

    id: str


class Checked(Message):
    id: str
    grammar: str


class Mask(Message):
    id: str
    bits: bytes  # one for each token, the lowest first
    cpu_seconds: float


class Invalid(Message):
    """The worker found a fault in the constraint."""

    id: str
    message: str
    param: str | None


class OverLimit(Message):
    """The job ended its worker."""

    id: str
    cause: str  # completes "The schema or grammar ..."


class Failed(Message):
    """The job could not be done, through no fault of the request's."""

    id: str
    cause: str  # for the log


class Lost(Message):
    """The worker ended for another reason. Send the Check again, or an Open with all the output."""

    id: str


Job = Check | Open | Advance
Reply = Checked | Mask | Invalid | OverLimit | Failed | Lost


class Channel:
    """Frames over one end of a socket pair. ZeroMQ has threads, so a fork could not use it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False  # by the other end
        self._unsent, self._unread = bytearray(), bytearray()

    @property
    def events(self) -> int:
        """What to poll the socket for."""
        return select.POLLIN | (select.POLLOUT if self._unsent else 0)

    def send(self, message: msgspec.Struct | bytes) -> None:
        """Queues a message, or a frame that was received, until `flush`."""
        frame = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        self._unsent += len(frame).to_bytes(HEADER)
        self._unsent += frame

    def flush(self) -> None:
        """Writes all that is queued, or for a non-blocking socket, as much as fits."""
        with suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]

    def receive(self) -> list[bytes]:
        """The whole frames that have arrived. Never blocks."""
        unread, frames = self._unread, []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self.socket.recv(1 << 16, socket.MSG_DONTWAIT):
                    unread += data
            self.closed = True
        while len(unread) >= (end := HEADER + int.from_bytes(unread[:HEADER])):
            frames.append(bytes(unread[HEADER:end]))
            del unread[:end]
        return frames


def wait(channels: list[Channel], seconds: float | None) -> None:
    """Until one of them can be read or flushed, or for this long."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.socket, channel.events)
    poller.poll(None if seconds is None else max(seconds, 0) * 1000)
