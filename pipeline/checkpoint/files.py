"""Reading a model's files, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from pipeline.errors import StartupError

T = TypeVar("T")

# All that is read from a model's folder, besides the weights.
CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
SINGLE_WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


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


def read_config(path: Path, shape: type[T]) -> T:
    """A config of transformers', which may be absent. It writes -Infinity, which JSON lacks."""
    try:
        return msgspec.convert(json.loads(read_text(path)) if path.exists() else {}, shape)
    except ValueError as error:
        raise StartupError(f"{path} is not valid: {error}") from None


def read_json(path: Path, shape: type[T], *, optional: bool = False) -> T:
    """An optional file that is absent reads as an empty object."""
    text = "{}" if optional and not path.exists() else read_text(path)
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not valid: {error}") from None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shard_names(folder: Path) -> list[str]:
    """The files that the index names."""
    return sorted(set(read_json(folder / WEIGHTS_INDEX, _Index).weight_map.values()))


def weight_names(folder: Path) -> list[str]:
    """The weight files that are loaded. As in transformers, a single one hides an index."""
    if (folder / SINGLE_WEIGHTS).exists():
        return [SINGLE_WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return shard_names(folder)
    raise StartupError(f"{folder} has neither {SINGLE_WEIGHTS} nor {WEIGHTS_INDEX}")


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_names(folder)]
