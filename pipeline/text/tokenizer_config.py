"""Reads tokenizer_config.json and the chat templates, as transformers does."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from pipeline.checkpoint.files import read_json, read_text
from pipeline.errors import StartupError


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json", dict[str, Any], optional=True)
    if "added_tokens_decoder" not in config:  # the older layout, where a second file overrides it
        config |= read_json(folder / "special_tokens_map.json", dict[str, Any], optional=True)
    return config


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Returns the named tokens, such as bos_token, that a chat template can use."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in read_tokenizer_config(folder).items()
        if name.endswith("_token")
    }
    return {name: text for name, text in named.items() if isinstance(text, str)}


def read_chat_templates(folder: Path, override: str | None) -> tuple[str | None, str | None]:
    """Returns the default template, and `tool_use`, which transformers picks for chats with tools.

    --chat-template replaces both.
    """
    if override is None:
        named = _read_named_templates(folder)
        return named.get("default"), named.get("tool_use")
    if os.path.isfile(override):  # Path.is_file raises for text too long to be a file name
        return read_text(Path(override)), None
    if "{{" in override or "{%" in override:
        return override, None
    raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")


class _NamedTemplate(Struct):
    name: str
    template: str


class _HasTemplates(Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def _read_named_templates(folder: Path) -> dict[str, str]:
    """Returns the templates by name. Jinja files override the config, then chat_template.json."""
    named: dict[str, str] = {}
    for name in ("chat_template.json", "tokenizer_config.json"):
        match read_json(folder / name, _HasTemplates, optional=True).chat_template:
            case str(template):
                named = {"default": template}
            case list(entries):
                named = {entry.name: entry.template for entry in entries}
            case dict(templates):
                named = templates
    if (path := folder / "chat_template.jinja").exists():
        named = {"default": read_text(path)}
    for name in ("default", "tool_use"):
        if (path := folder / "additional_chat_templates" / f"{name}.jinja").exists():
            named[name] = read_text(path)
    return named
