"""Reading a model's files, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from pipeline.errors import StartupError

T = TypeVar("T")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None


def read_edited(path: str, flag: str) -> str:
    """A file that a person saved, maybe on Windows. Bytes that are no Unicode become U+FFFD."""
    try:
        raw = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path}: {error.strerror}") from None
    return raw.decode(json.detect_encoding(raw), errors="replace")


def read_json(path: Path, shape: type[T], *, optional: bool = False) -> T:
    """An optional file that is absent reads as an empty object."""
    text = "{}" if optional and not path.exists() else read_text(path)
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not valid: {error}") from None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index, _Index).weight_map.values()))]
    raise StartupError(f"{folder} has neither {single.name} nor {index.name}")
