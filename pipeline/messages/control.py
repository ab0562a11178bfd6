"""Messages to and from the supervisor."""

from typing import Literal

from msgspec import Raw

from pipeline.messages.base import InHand, Message, Record, Role
from pipeline.messages.status import Capacity

# Any stage to the supervisor


class Ready(Message):
    process: str
    capacity: Capacity | None = None  # from the engine, which knows what its cache can hold


class Paired(Message):
    """An engine or a detokenizer has heard of the other's replacement."""

    process: str
    partner: str


class Failed(Message):
    process: str
    cause: str


class Heartbeat(Message):
    process: str
    load: dict[str, int]
    busy_seconds: float = 0.0


class Spans(Message):
    process: str
    profile: str
    batch: bytes  # as in telemetry/spans.py
    last: bool


# Frontend to supervisor


class Progress(Message):
    process: str
    revision: int  # of the latest Status that it has acted on
    busy_copies: list[int]
    drained: bool


class Broken(Message):
    """Not even one token gets through this copy."""

    process: str
    copy: int


class Order(Message):
    id: str
    action: Literal["load", "unload", "reload"]
    model: str


class Stored(Record):
    response: bytes  # JSON, as is the history
    history: bytes  # the conversation that a later request can go on from


class Keep(Message):
    id: str
    tenant: str
    response_id: str
    stored: Stored


class Recall(Message):
    id: str
    tenant: str
    response_id: str
    delete: bool = False
    with_history: bool = False


class Profile(Message):
    id: str
    seconds: float
    torch: bool


class EndProfile(Message):
    profile: str | None  # or whichever is running


# Frontend to frontend


class Evict(Message):
    """The model's queue is over its bound, and this tenant has the most in it."""

    model: str
    tenant: int


# Supervisor to every stage


class Replaced(Message):
    """A process has died. Messages to its successor wait until that has started."""

    role: Role
    dead: str
    successor: str
    in_hand: InHand
    from_outside: bool = False  # as far as can be told, it did not cause its own death


class Watch(Message):
    """Begin to record spans, or end."""

    profile: str
    on: bool
    torch: bool = False


# Supervisor to frontend


class Answer(Message):
    """To a Question, unless that is Refused."""

    id: str
    stored: Stored | None = None
    trace: bytes = b""
    kept: bool = False


class Found(Message):
    """A copy is one load of a model, with processes of its own. A reload makes a second."""

    copy: int
    model: Raw  # the Model


class Dismissed(Message):
    """These processes have ended, and have no successors."""

    processes: list[str]


class Shutdown(Message):
    reason: str
    failed: bool


Question = Order | Keep | Recall | Profile
