"""The messages that each kind of process accepts."""

from pipeline.messages.control import (
    EndProfile,
    Evict,
    FrontendStatus,
    Heartbeat,
    InstanceFailed,
    ModelLoaded,
    PeerUpdated,
    ProcessesRemoved,
    ProcessFailed,
    ProcessReplaced,
    Ready,
    SetProfiling,
    Shutdown,
    Spans,
    SupervisorReply,
    SupervisorRequest,
)
from pipeline.messages.outputs import Deltas, StepOutput
from pipeline.messages.passes import LoadModel, PassInputs
from pipeline.messages.requests import Abort, Submit
from pipeline.messages.status import Status
from pipeline.messages.tokenize import Refused, Tokenize, Tokenized

ToTokenizer = Tokenize | Abort | ProcessReplaced | SetProfiling
ToEngine = Submit | Abort | ProcessReplaced | SetProfiling
ToRank = LoadModel | PassInputs | ProcessReplaced | SetProfiling
ToDetokenizer = StepOutput | ProcessReplaced | SetProfiling
FromSupervisor = (
    SupervisorReply
    | ModelLoaded
    | ProcessesRemoved
    | Status
    | ProcessReplaced
    | SetProfiling
    | Shutdown
)
ToFrontend = Tokenized | Refused | Deltas | Evict | FromSupervisor
FromChild = Ready | PeerUpdated | ProcessFailed | Heartbeat | FrontendStatus
ToSupervisor = FromChild | Spans | InstanceFailed | SupervisorRequest | EndProfile
