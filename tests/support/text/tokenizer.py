"""The tokenizer stage in this process, with no sockets."""

from pipeline.config import Settings
from pipeline.messages.tokenize import Chat, Refused, Texts, Tokenize
from pipeline.planning.model_info import read_model
from pipeline.storage.in_flight import InFlightRecord
from pipeline.tokenizer_proc.tokenizer import Tokenizer


def load_model(folder, template=None):
    return read_model(folder, "m", Settings(model_dir="m", chat_template=template))


def make_stage(folder, template=None):
    return Tokenizer(load_model(folder, template), InFlightRecord())


def answer(stage, prompts, limit=8192, constraint=None):
    stage.handle(Tokenize("frontend-3/7", prompts, limit, constraint=constraint))
    replies = []
    while stage.busy:
        replies += stage.work()
    [(destination, reply)] = replies
    assert (destination, reply.id) == ("frontend-3", "frontend-3/7")
    return reply


def ask(stage, prompt, limit=8192):
    """Returns the ids of a text or of a list of messages, or the refusal."""
    reply = answer(stage, Texts([prompt]) if isinstance(prompt, str) else Chat(prompt), limit)
    return reply if isinstance(reply, Refused) else reply.prompts[0]
