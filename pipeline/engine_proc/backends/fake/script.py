"""Scripted replies for the fake device. docs/configuration.md describes the file."""

from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct

from pipeline.checkpoint.files import read_json
from pipeline.engine_proc.scheduling.request import Request
from pipeline.errors import StartupError
from pipeline.planning.model_info import ModelInfo
from pipeline.text.vocabulary import Vocabulary

Ending = Literal["stop", "nan", "crash", "hang"]


class Reply(NamedTuple):
    """The tokens of a scripted reply, and what happens after them."""

    tokens: list[int]
    then: Ending = "stop"


class _Rule(Struct, forbid_unknown_fields=True):
    say: str | list[int]
    when: str = ""
    then: Ending = "stop"


class _ScriptFile(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    replies: list[_Rule]


class Script:
    """The rules that choose a reply by the text of the prompt."""

    def __init__(self, rules: list[tuple[bytes, Reply]], pieces: list[bytes]) -> None:
        self._rules = rules
        self._pieces = pieces
        self._replies: WeakKeyDictionary[Request, Reply] = WeakKeyDictionary()

    def reply(self, request: Request) -> Reply:
        """Returns the reply of the first rule whose text is in the prompt, or an empty reply."""
        if request not in self._replies:
            prompt = b"".join(self._pieces[t] for t in request.tokens[: request.prompt_length])
            matches = (reply for when, reply in self._rules if when in prompt)
            self._replies[request] = next(matches, Reply([]))
        return self._replies[request]


def read_script(path: Path, model: ModelInfo, vocabulary: Vocabulary) -> Script:
    pieces = list(map(vocabulary.spelling, range(len(vocabulary.pieces))))
    ids = {piece: token for token, piece in enumerate(pieces) if piece}
    rules = []
    for rule in read_json(path, _ScriptFile).replies:
        tokens: list[int] = []
        for part in model.chat_format.split(rule.say) if isinstance(rule.say, str) else [*rule.say]:
            tokens += _spell(part.encode(), ids) if isinstance(part, str) else [part]
        if not all(0 <= token < len(pieces) for token in tokens):
            raise StartupError(f"{path}: the model has no tokens for {rule.say!r}")
        end = sorted(model.eos_token_ids)[:1] if rule.then == "stop" else []
        rules.append((rule.when.encode(), Reply(tokens + end, rule.then)))
    return Script(rules, pieces)


def _spell(text: bytes, ids: dict[bytes, int]) -> list[int]:
    """Returns tokens for exactly this text, longest piece first. A byte with no token gives -1."""
    longest, tokens, start = max(map(len, ids)), [], 0
    while start < len(text):
        ends = range(min(len(text), start + longest), start, -1)
        end = next((end for end in ends if text[start:end] in ids), start + 1)
        tokens.append(ids.get(text[start:end], -1))
        start = end
    return tokens
