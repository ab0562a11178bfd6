"""Everything that crosses a socket, with one union for each inbox."""

from typing import Any, Literal, Self

from msgspec import Raw, Struct

from pipeline.errors import RequestError

Role = Literal["frontend", "tokenizer", "engine", "rank", "detokenizer"]
Failure = Literal["not_finite", "error"]  # of one request: its logits, or an exception
FinishReason = Literal["stop", "length", "abort", Failure]
# The requests that a stage is working on, each with how far its output has got.
InHand = dict[str, int]


def request_id(frontend: str, serial: int) -> str:
    """An id names the frontend process that made it, and replies are routed by that."""
    return f"{frontend}/{serial}"


def frontend_of(request: str) -> str:
    return request.partition("/")[0]


class Record(Struct, array_like=True):
    """A part of a message."""


class Message(Struct, array_like=True, tag=True):
    """One frame on a socket."""


# Frontend to tokenizer, and back


class Chat(Struct):
    messages: list[dict[str, Any]]


class Tokenize(Message):
    id: str
    prompts: list[str] | Chat
    max_model_len: int
    size: int = 0  # of the prompts, in bytes


class Tokenized(Message):
    id: str
    prompts: list[list[int]]


class Refused(Message):
    id: str
    message: str
    param: str | None
    status: int
    code: str | None

    @classmethod
    def because(cls, request: str, error: RequestError) -> Self:
        return cls(request, error.message, error.param, error.status, error.code)

    def error(self) -> RequestError:
        return RequestError(self.message, self.param, status=self.status, code=self.code)


# Frontend to engine


class Sampling(Record, kw_only=True):
    """Checked, and with the defaults filled in."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # with the model's own, unless they are ignored
    logprobs: int | None = None  # score each token, with this many alternatives
    score_prompt: bool = False


class Echo(Record):
    prompt: list[int]
    text: str | None  # as the client wrote it, unless it sent ids
    scored: bool


class TextOptions(Record):
    stop: list[str] = []
    min_tokens: int = 0
    continues_prompt: bool = True  # false where the output is a text of its own, as in a chat
    echo: Echo | None = None


class Submit(Message):
    id: str
    prompt: list[int]
    sampling: Sampling
    text_options: Raw  # TextOptions, which the engine passes on without reading
    tenant: str = ""  # tenants share the engine evenly
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    output: list[int] = []  # what the client already has, if the request is being resumed


class Abort(Message):
    id: str
    finish: Literal["abort", "length"] = "abort"


# Engine to detokenizer


class Opened(Record):
    id: str
    text_options: Raw
    output: list[int] = []


class Score(Record):
    """Log-probabilities from the model's own logits, before any bias, penalty or filter."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Output(Record, gc=False):
    """Every Submit ends in exactly one Output with a finish reason."""

    id: str
    token: int | None
    finish: FinishReason | None = None
    cached_tokens: int = 0
    scores: list[Score] | None = None  # of this token; the first Output has the prompt's before it


class Step(Message):
    engine: str
    opened: list[Opened]
    outputs: list[Output]


# Engine to its other tensor-parallel ranks


class Load(Message):
    plan: Raw  # the back end's own description of what to allocate


class Run(Message):
    inputs: list[list[Any]]  # the tensors of one pass


# Detokenizer to frontend


class ScoredPiece(Record):
    piece: bytes
    offset: int  # in characters, from the start of the reply's text
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[bytes, float]]


class Delta(Record, gc=False):
    id: str
    token: int | None
    text: str
    cached_tokens: int
    finish: FinishReason | None = None
    scores: list[ScoredPiece] | None = None


class Deltas(Message):
    deltas: list[Delta]


# Any stage to the supervisor


class Capacity(Record):
    max_model_len: int
    max_num_seqs: int


class Ready(Message):
    process: str
    capacity: Capacity | None = None  # from the engine, which knows what its cache can hold


class Paired(Message):
    """An engine or a detokenizer has heard of the other's replacement."""

    process: str
    partner: str


class Reached(Message):
    """From the frontend, which has the last word on these."""

    process: str
    state: Literal["ok", "drained", "broken"]


class Failed(Message):
    process: str
    cause: str


class Heartbeat(Message):
    process: str
    load: dict[str, int]


# Supervisor to every stage


class Replaced(Message):
    """A process has died. Messages to its successor wait until that has started."""

    role: Role
    dead: str
    successor: str
    in_hand: InHand
    from_outside: bool = False  # as far as can be told, it did not cause its own death


# Supervisor to frontend


class Found(Message):
    model: Raw  # the Model, which may have to be downloaded after the frontend has started


class Process(Struct):
    role: Role
    pid: int | None  # None while a restart waits
    model: str | None
    restarts: int = 0


class Status(Message, kw_only=True):
    processes: list[Process] = []
    load: dict[Role, dict[str, int]] = {}
    capacity: Capacity | None = None  # None until every stage has been ready
    tokenizers: list[str] = []  # those that are ready
    engine: str | None = None  # if it is ready, and its ranks and detokenizer too
    draining: bool = False


class Shutdown(Message):
    reason: str
    failed: bool


ToTokenizer = Tokenize | Abort | Replaced
ToEngine = Submit | Abort | Replaced
ToRank = Load | Run | Replaced
ToDetokenizer = Step | Replaced
ToFrontend = Tokenized | Refused | Deltas | Found | Status | Replaced | Shutdown
ToSupervisor = Ready | Paired | Reached | Failed | Heartbeat
