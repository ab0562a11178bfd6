"""From --model-dir to a folder on disk."""

import os
import re
from pathlib import Path
from typing import Literal

from pipeline.checkpoint.families import read_architecture
from pipeline.checkpoint.files import weight_files
from pipeline.errors import StartupError

Needs = Literal["config", "text", "weights"]

HUB_ID = re.compile(r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?")
TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
FILES: dict[Needs, list[str]] = {
    "config": ["config.json"],
    "text": TEXT_FILES,
    "weights": [*TEXT_FILES, "model*.safetensors", "model.safetensors.index.json"],
}
HUB_TIMEOUT_SECONDS = 10


def default_name(model_dir: str) -> str:
    match = HUB_ID.fullmatch(model_dir)
    if match and not os.path.isdir(model_dir):
        return match["id"]
    return model_dir.rstrip("/") or model_dir


def locate_model(model_dir: str, needs: Needs = "weights") -> Path:
    """The folder, downloaded if need be."""
    if os.path.isdir(folder := os.path.expanduser(model_dir)):
        return Path(folder)
    match = HUB_ID.fullmatch(model_dir)
    if not match or os.path.exists(folder):
        raise StartupError(f"--model-dir {model_dir} is not a folder")
    source = (match["id"], match["revision"], needs)
    return _cached(*source) or _download(*source)


def _cached(repository: str, revision: str | None, needs: Needs) -> Path | None:
    """A restart neither waits for the hub nor changes the model."""
    from huggingface_hub import snapshot_download  # slow to import

    try:
        folder = Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=FILES[needs], local_files_only=True
            )
        )
        required = [folder / "config.json"]
        required += [folder / "tokenizer.json"] if needs != "config" else []
        required += weight_files(folder) if needs == "weights" else []
    except (OSError, ValueError, StartupError):
        return None
    return folder if all(path.exists() for path in required) else None


def _download(repository: str, revision: str | None, needs: Needs) -> Path:
    import huggingface_hub as hub

    try:
        # One short try first: a download retries for minutes, even for a mistyped folder.
        url = hub.hf_hub_url(repository, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS)
        # Then the config alone, so that an unsupported model costs no gigabytes.
        config = hub.hf_hub_download(repository, "config.json", revision=revision)
        read_architecture(Path(config).parent)
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=FILES[needs])
        )
    except StartupError:
        raise
    except hub.errors.GatedRepoError:
        reason = "it is gated: accept its licence and set HF_TOKEN"
    except hub.errors.RepositoryNotFoundError:
        reason = "there is no such model, or it is private and HF_TOKEN is not set"
    except hub.errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except Exception as error:  # the hub's client has no one base class for its failures
        reason = str(error).strip().partition("\n")[0] or repr(error)
    name = f"{repository}@{revision}" if revision else repository
    raise StartupError(f"--model-dir {name} is not a folder, and cannot be downloaded: {reason}")
