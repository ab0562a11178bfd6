"""Where compiled kernels and self-test results go, even if the cache folder cannot take them."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

from pipeline.machine import cache_folder

log = logging.getLogger(__name__)

_fallback: Path | None = None


def fall_back_to(folder: str) -> None:
    """Sets the fallback. A server gives its private folder, so ranks and restarts share a build."""
    global _fallback
    _fallback = Path(folder)


def find(name: str) -> Path | None:
    """Returns the file of that relative name, from the fallback or else the cache folder."""
    paths = (root / name for root in (_fallback, cache_folder()) if root)
    return next(filter(os.path.exists, paths), None)


def writable_folder(name: str, executable: bool = False) -> Path:
    """Returns the cache's subfolder, or the fallback's, as in a container with a read-only home.

    `executable` is for a library that loads its shared objects straight from there.
    """
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = error.strerror
    else:
        if not (executable and os.statvfs(folder).f_flag & os.ST_NOEXEC):
            return folder
        reason = "mounted noexec"
    log.warning(
        "cannot use %s (%s), so each start repeats this; set XDG_CACHE_HOME", folder, reason
    )
    (folder := (_fallback or _temporary_fallback()) / name).mkdir(exist_ok=True)
    return folder


def _temporary_fallback() -> Path:
    """For a process that is no part of a server, such as a benchmark."""
    fall_back_to(folder := tempfile.mkdtemp(prefix="pipeline-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
