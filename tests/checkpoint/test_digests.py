import os
import shutil
import time
from types import SimpleNamespace

import pytest

from pipeline.checkpoint import digests
from pipeline.checkpoint.digests import digest_files
from pipeline.checkpoint.files import CONFIG_FILES, TOKENIZER_FILES
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.planning.model_info import read_model
from tests.support.checkpoints import copy_without_weights, edit_json

ROLES = {"engine", "rank", "tokenizer", "detokenizer"}
ENGINES = {"engine", "rank"}
SIZE = 200_000
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def hashed(monkeypatch, tmp_path):
    """Makes a file of SIZE count as large. Returns the sizes of the large files that are hashed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "PART_BYTES", 2**15)
    monkeypatch.setattr(digests, "READ_BYTES", 2**13)
    monkeypatch.setattr(digests, "THREADS", 1)
    sizes, hash_parts = [], digests._hash_parts
    monkeypatch.setattr(digests, "_hash_parts", lambda *a: sizes.append(a[1]) or hash_parts(*a))
    return sizes


@pytest.fixture
def folder(sentencepiece, tmp_path):
    folder = copy_without_weights(sentencepiece, tmp_path / "model")
    for name in ("generation_config.json", "special_tokens_map.json"):
        edit_json(folder / name)
    edit_json(folder / INDEX, weight_map={"a": "one.safetensors", "b": "more/two.safetensors"})
    (folder / "more").mkdir()
    for name in ("one.safetensors", "more/two.safetensors"):
        (folder / name).write_bytes(bytes(SIZE))
    return folder


def read(folder, **settings):
    return read_model(folder, "name", Settings(model_dir=str(folder), **settings))


def stale_roles(model, name=""):
    """Returns the roles that would refuse to restart because a file has changed."""
    messages = {}
    for role in ROLES:
        try:
            model.check_files(role)
        except StartupError as error:
            messages[role] = str(error)
    assert all(name in each.partition("since they were loaded: ")[2] for each in messages.values())
    return set(messages)


def flip_bit(path, offset):
    """Edits the file in place and restores its times, as `rsync --inplace -t` does."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("offset", [0, 2**13, 2**15 - 1, 2**15, 2**17, SIZE - 1])
@pytest.mark.parametrize("name", ["one.safetensors", "more/two.safetensors"])
def test_any_changed_byte_of_the_weights_is_noticed(folder, name, offset):
    model = read(folder)
    flip_bit(folder / name, offset)
    assert stale_roles(model, name) == ENGINES
    assert read(folder).fingerprint != model.fingerprint
    flip_bit(folder / name, offset)
    assert (stale_roles(model), read(folder).fingerprint) == (set(), model.fingerprint)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        *((name, ROLES) for name in TOKENIZER_FILES),
        *((name, ENGINES) for name in CONFIG_FILES),
        ("chat_template.jinja", ROLES - ENGINES),
    ],
)
def test_any_change_to_a_text_file_is_noticed(folder, name, roles):
    model = read(folder)
    (folder / name).write_text((folder / name).read_text() + " ")
    assert stale_roles(model, name) == roles
    assert read(folder).fingerprint != model.fingerprint
    (folder / name).unlink()
    assert stale_roles(model, name) == roles


def test_shadowed_or_removed_weight_files_are_noticed(folder):
    model = read(folder)
    (folder / "model.safetensors").write_bytes(b"other")
    assert stale_roles(model, "model.safetensors") == ENGINES
    (folder / "model.safetensors").unlink()
    edit_json(folder / INDEX, weight_map={"a": "one.safetensors"})
    assert stale_roles(model, "two.safetensors") == ENGINES
    (folder / INDEX).unlink()
    assert stale_roles(model, "one.safetensors") == ENGINES


def test_only_the_content_of_loaded_files_counts(folder, tmp_path):
    model, copy = read(folder), shutil.copytree(folder, tmp_path / "copy")
    for name in ("adapter_model.safetensors", "adapter_config.json", "README.md"):
        (folder / name).write_text("unrelated")
    (folder / "one.safetensors").touch()
    assert read(copy).fingerprint == read(folder).fingerprint == model.fingerprint
    for name in ("tokenizer.json", "more/two.safetensors"):
        (copy / name).replace(folder / name)
    assert (stale_roles(model), read(folder).fingerprint) == (set(), model.fingerprint)


def test_the_chat_template_flag_replaces_the_folders_template_in_the_fingerprint(folder):
    (template := folder / "custom.jinja").write_text("{{ 1 }}")
    model = read(folder, chat_template=str(template))
    (folder / "chat_template.jinja").write_text("{{ 2 }}")
    assert not stale_roles(model)
    assert read(folder, chat_template="{{ 1 }}").fingerprint == model.fingerprint
    template.write_text("{{ 3 }}")
    assert read(folder, chat_template=str(template)).fingerprint != model.fingerprint


def test_weights_are_read_once_for_all_starts_and_restarts(folder, hashed, tmp_path):
    model = read(folder)
    assert (read(folder), stale_roles(model), hashed.count(SIZE)) == (model, set(), 2)
    for entry in (tmp_path / "cache").rglob("digests/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert (read(folder), hashed.count(SIZE)) == (model, 4)


def test_restarts_read_no_weights_when_the_cache_is_unwritable(folder, hashed, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    model = read(folder)
    assert (stale_roles(model), hashed.count(SIZE)) == (set(), 2)
    flip_bit(folder / "one.safetensors", 0)
    assert stale_roles(model) == ENGINES


def test_a_write_in_the_same_tick_as_the_last_is_not_missed(folder, monkeypatch):
    """The file system here keeps whole seconds, and a second write comes within the first one."""
    path, size = folder / "one.safetensors", {"st_size": SIZE, "st_dev": 1, "st_ino": 1}
    second = time.time_ns() // 10**9 * 10**9
    status = SimpleNamespace(**size, st_mtime_ns=second, st_ctime_ns=second)

    def sleep(seconds):
        if time.time() + seconds >= second / 1e9 + 1:
            flip_bit(path, 0)

    with monkeypatch.context() as patch:
        patch.setattr(digests, "os", SimpleNamespace(**vars(os) | {"fstat": lambda _: status}))
        patch.setattr(digests, "time", SimpleNamespace(time=time.time, sleep=sleep))
        [cached] = digest_files(folder, [path.name]).values()
    assert path.read_bytes()[0] == 1
    assert digest_files(folder, [path.name])[path.name].content == cached.content
