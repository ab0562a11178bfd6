"""The messages that each kind of process accepts."""

from pipeline.messages.control import (
    Answer,
    Broken,
    Dismissed,
    EndProfile,
    Evict,
    Failed,
    Found,
    Heartbeat,
    Paired,
    Progress,
    Question,
    Ready,
    Replaced,
    Shutdown,
    Spans,
    Watch,
)
from pipeline.messages.outputs import Deltas, Step
from pipeline.messages.passes import Inputs, Load
from pipeline.messages.requests import Abort, Submit
from pipeline.messages.status import Status
from pipeline.messages.tokenize import Refused, Tokenize, Tokenized

ToTokenizer = Tokenize | Abort | Replaced | Watch
ToEngine = Submit | Abort | Replaced | Watch
ToRank = Load | Inputs | Replaced | Watch
ToDetokenizer = Step | Replaced | Watch
FromSupervisor = Answer | Found | Dismissed | Status | Replaced | Watch | Shutdown
ToFrontend = Tokenized | Refused | Deltas | Evict | FromSupervisor
FromChild = Ready | Paired | Failed | Heartbeat | Progress
ToSupervisor = FromChild | Spans | Broken | Question | EndProfile
