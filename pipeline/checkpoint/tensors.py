"""What a checkpoint's weight files hold, read without torch."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from pipeline.checkpoint.files import weight_files
from pipeline.errors import StartupError

HEAD = "lm_head.weight"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
READ_BYTES = 2**20


class _Entry(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)  # the metadata has none


class _Span(NamedTuple):
    path: Path
    start: int
    size: int


def bare_name(name: str) -> str:
    """A weight's name without `model.`, which transformers adds or drops as it needs to."""
    return re.sub(r"^(model\.)+", "", name)


def stores_own_head(folder: Path, embedding: str) -> bool:
    """Whether both the head and the embedding are stored, and differ."""
    try:
        spans = {name: span for path in weight_files(folder) for name, span in _spans(path).items()}
        pair = [spans[name] for name in (HEAD, bare_name(embedding)) if name in spans]
        return len(pair) == 2 and not _same_bytes(*pair)
    except (OSError, ValueError, StartupError):  # the engine reports missing or broken weights
        return False


def _spans(path: Path) -> dict[str, _Span]:
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header = msgspec.json.decode(file.read(length), type=dict[str, _Entry | None])
    offsets = {name: entry.data_offsets for name, entry in header.items() if entry}
    return {
        bare_name(name): _Span(path, 8 + length + start, end - start)
        for name, (start, end) in offsets.items()
    }


def _same_bytes(first: _Span, second: _Span) -> bool:
    with first.path.open("rb") as one, second.path.open("rb") as other:
        one.seek(first.start)
        other.seek(second.start)
        sizes = (min(READ_BYTES, left) for left in range(first.size, 0, -READ_BYTES))
        return first.size == second.size and all(one.read(n) == other.read(n) for n in sizes)
