"""Converts a setting's value. Flags, variables and config files all follow these rules."""

import difflib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import inspect

from pipeline.config import ACCESS_SETTINGS, SECRETS, Settings
from pipeline.errors import StartupError

TYPES = {each.name: each.type for each in msgspec.structs.fields(Settings)}
# Free text in which case has no meaning. Choices and booleans ignore it too.
CASELESS = ("instance_type", "rope_scaling")
BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}  # besides true, false, 1 and 0


def convert(name: str, given: object, kind: Any) -> Any:
    """Returns `given` as the type `kind`. Raises ValueError with a reason that shows no secret."""
    described = describe(kind)
    if isinstance(described, inspect.VarTupleType):
        items = given if isinstance(given, list) else [given]
        value: object = [_normalize(name, item, described.item_type) for item in items]
    else:
        value = _normalize(name, given, described)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        if isinstance(described, inspect.LiteralType):
            choices = [str(choice) for choice in described.values]
            advice = f"{nearest(str(given), choices)} Choose from {', '.join(choices)}"
            raise ValueError(advice) from None
        raise ValueError(str(error).replace(" | null", "")) from None


def convert_text(name: str, given: str | list[str] | bool, source: str) -> Any:
    """Converts what a flag or a variable gives. Raises StartupError, which names `source`."""
    if not isinstance(given, bool) and isinstance(describe(TYPES[name]), inspect.VarTupleType):
        texts = [given] if isinstance(given, str) else given
        given = [item for text in texts for item in split_list(name, text)]
    try:
        return convert(name, given, TYPES[name])
    except ValueError as error:
        shown = "that" if name in ACCESS_SETTINGS else repr(given)
        raise StartupError(f"{source} cannot be {shown}: {error}") from None


def split_list(name: str, text: str) -> list[str]:
    """The items of a list that is written as one string. A secret is always one item."""
    return [text] if name in SECRETS else text.replace(",", " ").split() or [""]


def describe(kind: Any) -> inspect.Type:
    """The type without its description."""
    described = inspect.type_info(kind)
    return described.type if isinstance(described, inspect.Metadata) else described


def nearest(word: str, choices: Collection[str]) -> str:
    [match] = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0)
    return f"did you mean {match}?"


def _normalize(name: str, value: object, described: inspect.Type) -> object:
    if name in ACCESS_SETTINGS:
        return _normalize_access(name, value)
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if isinstance(described, inspect.BoolType):
        return BOOLEANS.get(word, word)
    types = described.types if isinstance(described, inspect.UnionType) else [described]
    is_text = any(isinstance(each, inspect.StrType) for each in types)
    return value if is_text and name not in CASELESS else word


def _normalize_access(name: str, value: object) -> object:
    # A secret that was saved by `echo` or on Windows ends with a line break.
    value = value.strip() if isinstance(value, str) else value
    if value is None or value == "":
        raise ValueError("it is empty; give it a value, or remove it")
    if name not in SECRETS and "-----BEGIN" in str(value):
        raise ValueError("it takes the path of a file, not the file's content")
    return value
