"""Everything that crosses a socket, with one union for each inbox."""

from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, Self

from msgspec import Raw, Struct

from pipeline.errors import RequestError

Role = Literal["frontend", "tokenizer", "engine", "rank", "detokenizer"]
Failure = Literal["not_finite", "grammar", "error"]  # of one request
# "broken_call": the model ended its reply, and a tool call in it is not whole or names no tool.
FinishReason = Literal["stop", "length", "timeout", "broken_call", "abort", Failure]
# The requests that a stage is working on, each with how far its output has got.
InHand = dict[str, int]
# Whether a reply begins in the model's reasoning, may begin with some, or has none.
Reasoning = Literal["open", "possible", "none"]
PartKind = Literal["reasoning", "text", "call", "arguments"]


def request_id(frontend: str, copy: int, serial: int) -> str:
    """Replies are routed by the id: to the frontend that made it, and to its copy of a model."""
    return f"{frontend}/{copy}/{serial}"


def frontend_of(request: str) -> str:
    return request.partition("/")[0]


def copy_of(request: str) -> int:
    return int(request.split("/")[1])


class Record(Struct, array_like=True):
    """A part of a message."""


class Message(Struct, array_like=True, tag=True):
    """One frame on a socket."""


# Frontend to tokenizer, and back


class Tool(Record):
    name: str
    description: str
    parameters: str  # JSON, as is all that has a client's numbers: msgpack's end at 64 bits
    strict: bool = False


class Chat(Struct, tag=True):
    messages: list[dict[str, Any]]
    tools: list[Tool] = []
    must_call: bool = False
    named: str | None = None  # the one tool to call
    restricted: bool = False  # to these tools, or to none, of those that the model may know of
    parallel: bool = True
    ending: Literal["reply", "continue", "none"] = "reply"  # what follows the last message
    variables: str = "{}"  # for the template, in JSON

    @property
    def holds_calls(self) -> bool:
        """Whether calls need a grammar."""
        return self.must_call or any(self.restricted or tool.strict for tool in self.tools)


class Texts(Struct, tag=True):
    texts: list[str]
    add_special_tokens: bool = True


class Ids(Struct, tag=True):
    """To be turned into text."""

    ids: list[int]


class Questions(Struct, tag=True):
    state: str
    questions: list[tuple[str, list[str]]]  # each one's text and options
    truncate: bool


class Constraint(Record):
    kind: Literal["json", "regex", "choice", "grammar"]
    source: str  # a schema or a list of choices is in JSON
    field: str  # for errors


class Tokenize(Message):
    id: str
    prompts: Texts | Chat | Questions | Ids
    max_model_len: int
    tenant: str = ""
    constraint: Constraint | None = None
    size: int = 0  # in bytes


class Fork(Record):
    """Where a question's options part ways: the next tokens, each with its options."""

    question: int
    branches: dict[int, list[int]]


class Tokenized(Message):
    id: str
    prompts: list[list[int]] = []
    reasoning: Reasoning = "none"
    grammar: str | None = None
    text: str = ""  # for Ids
    # For Questions:
    forks: list[Fork] = []  # one for each prompt
    prompt_tokens: int = 0  # with the state counted once
    truncated: bool = False
    reasoning_end: list[int] = []  # the tokens that close the model's reasoning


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


class TokenRules(Struct, array_like=True, frozen=True, cache_hash=True):
    """What a model's generation_config.json bans or biases, for every request."""

    # A sequence biases or bans its last token wherever the others come just before.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()  # as the output's first token
    no_repeat_ngram_size: int = 0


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
    named_ids: list[int] = []  # the alternatives to score, in place of the likeliest
    grammar: str | None = None  # llguidance's, and known to compile
    rules: TokenRules | None = None

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias or self.grammar or self.rules)


class Echo(Record):
    prompt: list[int]
    text: str | None  # as the client wrote it, unless it sent ids
    scored: bool


class Parsing(Record):
    """What to look for in a reply."""

    reasoning: Reasoning = "none"
    tools: list[str] = []
    must_call: bool = False
    parallel: bool = True
    formatted: bool = False  # any text is held to a constraint, and so has no call inside it
    # Each tool's JSON Schema, for the formats of calls that do not tell a string from other values.
    schemas: dict[str, str] = {}
    strict: bool = False  # a grammar holds the calls, so text that only resembles one is no call
    scored: bool = False  # the Deltas tell which tokens make up the answer's text


class TextOptions(Record):
    stop: list[str] = []
    min_tokens: int = 0
    continues_prompt: bool = True  # false where the output is a text of its own, as in a chat
    echo: Echo | None = None
    parsing: Parsing | None = None


class Sibling(Record):
    """Another choice for a Submit's prompt. It differs from the first in just these."""

    id: str
    seed: int
    output: list[int] = []


class Submit(Message):
    id: str
    prompt: list[int]
    sampling: Sampling
    text_options: Raw  # TextOptions, which the engine passes on without reading
    tenant: str = ""  # tenants share the engine evenly
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    output: list[int] = []  # what the client already has, if the request is being resumed
    siblings: list[Sibling] = []
    probe: bool = False  # a health check, for which no other request is preempted


class Abort(Message):
    id: str
    finish: Literal["abort", "timeout"] = "abort"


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
    scheduled_at: float | None = None  # the first Output tells when the first step began


class Step(Message):
    engine: str
    opened: list[Opened]
    outputs: list[Output]


# Engine to its other tensor-parallel ranks


class Load(Message):
    plan: Raw  # the back end's own description of what to allocate


class TableUpdate(Record, gc=False):
    """Blocks that a request has gained in one cache group."""

    group: int
    row: int
    start: int
    blocks: bytes  # int32, since a long list would be slow to convert


class Inputs(Message):
    """A pass to run. Most fields are those of `Batch` in engine_proc/models/ops.py, flattened.

    Each rank keeps the block tables from one pass to the next, so it must run every pass, in order.
    """

    token_ids: list[int]
    positions: list[int]
    output_rows: list[int]
    temperatures: list[float]
    slots: list[int]
    row_starts: list[int]
    table_rows: list[int] = []
    table_updates: list[TableUpdate] = []
    table_width: int = 0  # the blocks of the longest context, or of the bucket's


# Detokenizer to frontend


class ScoredPiece(Record):
    piece: bytes
    offset: int  # in characters, from the start of the reply's text
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[bytes, float]]


class Part(Record, gc=False):
    kind: PartKind
    text: str  # a call's is its name, and its arguments follow


def merge_parts(parts: list[Part]) -> list[Part]:
    merged: list[Part] = []
    for kind, group in groupby(parts, attrgetter("kind")):
        run = list(group)
        merged += run if kind == "call" else [Part(kind, "".join([part.text for part in run]))]
    return merged


class Delta(Record, gc=False):
    id: str
    token: int | None
    parts: list[Part]
    cached_tokens: int
    finish: FinishReason | None = None
    scores: list[ScoredPiece] | None = None
    stop_string: str | None = None  # the one that ended it
    scheduled_at: float | None = None
    # The token is part of the reasoning: "open" if that goes on after it, "closed" if it ends it.
    # After "opening", the rest of its opening marker is to come, so it cannot be closed yet.
    reasoning: Literal["opening", "open", "closed"] | None = None
    # With `Parsing.scored`, the tokens now known to be in the answer's text: for each, the offset
    # of its score, and its bytes in that text.
    answer_tokens: list[tuple[int, bytes]] | None = None


class Deltas(Message):
    deltas: list[Delta]


# Any stage to the supervisor


class Capacity(Record):
    max_model_len: int
    max_num_seqs: int
    cached_tokens: int
    arithmetic: str = ""  # the kernels, types and library versions that decide how results round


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


class Post(Struct, array_like=True, frozen=True):
    """A place in the server. It outlasts the processes that hold it, over restarts and reloads."""

    role: Role | Literal["supervisor"]
    model: str | None = None
    index: int = 0  # among those of its role and model


class Process(Struct):
    role: Role | Literal["supervisor"]
    pid: int | None  # None while a restart waits
    model: str | None
    replica: int | None
    restarts: int
    load: dict[str, int]
    index: int = 0
    memory_bytes: int = 0


class Replica(Record):
    engine: str
    detokenizer: str
    # Ready once both are, and each has the other's name. Failing after a start that did not work.
    state: Literal["ready", "starting", "failing"]


class CopyStatus(Record):
    capacity: Capacity  # of each replica
    tokenizers: list[str]  # those that are ready
    replicas: list[Replica]


class ModelStatus(Record):
    state: Literal["unloaded", "loading", "loaded", "reloading", "unloading", "failed"]
    serving: int | None = None  # the copy that takes new requests
    memory: int = 0  # the bytes of its copies' weights and KV budgets
    error: str | None = None  # why it last failed
    lost: bool = False  # it failed while it was serving


class Status(Message, kw_only=True):
    revision: int = 0
    started: bool = False  # whether the models for the start have been loaded
    draining: bool = False
    frontends: list[str] = []
    models: dict[str, ModelStatus] = {}
    copies: dict[int, CopyStatus] = {}
    processes: list[Process] = []
    supervisor: Process | None = None
    totals: list[tuple[Post, dict[str, float]]] = []
    born: float = 0.0  # on the monotonic clock


class Shutdown(Message):
    reason: str
    failed: bool


Question = Order | Keep | Recall | Profile
ToTokenizer = Tokenize | Abort | Replaced | Watch
ToEngine = Submit | Abort | Replaced | Watch
ToRank = Load | Inputs | Replaced | Watch
ToDetokenizer = Step | Replaced | Watch
FromSupervisor = Answer | Found | Dismissed | Status | Replaced | Watch | Shutdown
ToFrontend = Tokenized | Refused | Deltas | Evict | FromSupervisor
FromChild = Ready | Paired | Failed | Heartbeat | Progress
ToSupervisor = FromChild | Spans | Broken | Question | EndProfile
