"""The messages between a client, its broker and the workers."""

from msgspec.msgpack import Decoder

from pipeline.messages.base import Message, Reasoning
from pipeline.messages.tokenize import Chat, Constraint


class Check(Message):
    """Asks for a reply's grammar to be built and compiled. The answer is Checked."""

    id: str
    tenant: str
    constraint: Constraint | None
    chat: Chat | None
    reasoning: Reasoning
    only_strict_schemas: bool = False  # other tools then take any object as their arguments

    @property
    def relaxes_schemas(self) -> bool:
        """Whether tools that are not strict get as much of their schemas enforced as possible."""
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
    """A grammar that is known to compile."""

    id: str
    grammar: str


class Mask(Message):
    """The tokens that the grammar allows next."""

    id: str
    bits: bytes  # one for each token, the lowest first
    cpu_seconds: float


class Invalid(Message):
    """The request's constraint is invalid or unsupported."""

    id: str
    message: str
    param: str | None


class OverLimit(Message):
    """The job ended its worker, such as by exceeding a limit on time or memory."""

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

JOBS: Decoder[Job | Close] = Decoder(Job | Close)
REPLIES: Decoder[Reply] = Decoder(Reply)
