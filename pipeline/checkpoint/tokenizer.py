"""tokenizer_config.json and the chat template, read as transformers reads them."""

import os
from pathlib import Path
from typing import Any

from pipeline.checkpoint.files import read_json, read_text
from pipeline.errors import StartupError


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json", dict[str, Any], optional=True)
    if "added_tokens_decoder" not in config:  # the older layout, where a second file wins
        config |= read_json(folder / "special_tokens_map.json", dict[str, Any], optional=True)
    return config


def tokenizer_class(folder: Path) -> str:
    """For two families, transformers does not believe the class that the config names."""
    model_type = read_json(folder / "config.json", dict[str, Any]).get("model_type")
    declared = str(read_tokenizer_config(folder).get("tokenizer_class")).removesuffix("Fast")
    return {"mistral": "TokenizersBackend", "qwen2": "Qwen2Tokenizer"}.get(
        str(model_type), declared
    )


def read_special_tokens(folder: Path) -> dict[str, str]:
    """The named tokens, such as bos_token, that a chat template can use."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in read_tokenizer_config(folder).items()
        if name.endswith("_token")
    }
    return {name: text for name, text in named.items() if isinstance(text, str)}


def read_chat_template(folder: Path, override: str | None) -> str | None:
    if override is not None:
        if os.path.isfile(override):  # unlike Path's, it allows text too long to be a name
            return read_text(Path(override))
        if "{{" in override or "{%" in override:
            return override
        raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = read_tokenizer_config(folder).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def read_tool_template(folder: Path, override: str | None) -> str | None:
    """The template named tool_use, which transformers picks for a chat that has tools."""
    templates = read_tokenizer_config(folder).get("chat_template")
    if override is not None or not isinstance(templates, list):
        return None
    return next((each["template"] for each in templates if each["name"] == "tool_use"), None)
