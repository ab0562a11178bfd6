"""Content hashes of a model's files. A large file's hash is cached, so the file is read once."""

import logging
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_128

from pipeline.machine import cache_folder

log = logging.getLogger(__name__)

READ_BYTES = 2**20
PART_BYTES = 2**24  # what one thread hashes. A smaller file is quicker to hash than to look up
THREADS = 16  # more than hashing needs, since a network disk needs parallel reads
TAIL_BYTES = 2**16


class Digest(Struct, frozen=True):
    """A file's content hash, and a hash of its metadata that shows whether it is still valid."""

    content: str
    stamp: str | None = None


def digest_files(
    folder: Path, names: Iterable[str], known: Mapping[str, Digest] | None = None
) -> dict[str, Digest]:
    """Returns the digests by name. An unreadable file is left out, for its reader to report."""
    digests = {}
    for name in names:
        with suppress(OSError), open(path := folder / name, "rb") as file:
            digests[name] = _digest(path, file.fileno(), known.get(name) if known else None)
    return digests


def changed_files(before: Mapping[str, Digest], after: Mapping[str, Digest]) -> list[str]:
    """Returns the names of the files that were modified, removed or added."""
    old, new = ({(name, x.content) for name, x in each.items()} for each in (before, after))
    return sorted({name for name, _ in old ^ new})


def _digest(path: Path, descriptor: int, known: Digest | None) -> Digest:
    status = os.fstat(descriptor)
    if status.st_size <= PART_BYTES:
        return Digest(_hash_part(descriptor, 0).hex())
    # The stamp includes the file's tail, since images and mounts can fake times.
    tail = os.pread(descriptor, TAIL_BYTES, max(0, status.st_size - TAIL_BYTES))
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    stamp = xxh3_128(repr(identity).encode() + tail).hexdigest()
    if known and known.stamp == stamp:
        return known
    entry = cache_folder() / "digests" / xxh3_128(os.fsencode(path.resolve())).hexdigest()
    with suppress(OSError, msgspec.DecodeError):
        if (saved := msgspec.json.decode(entry.read_bytes(), type=Digest)).stamp == stamp:
            return saved
    _wait_for_next_tick(status.st_ctime_ns)
    digest = Digest(_hash_parts(descriptor, status.st_size), stamp)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(msgspec.json.encode(digest))  # a torn entry is invalid JSON: a miss
    except OSError as error:
        log.info("the next start will hash %s again: %s; set XDG_CACHE_HOME", path, error)
    return digest


def _wait_for_next_tick(ctime_ns: int) -> None:
    """Waits out the file system clock's tick, since two writes in one tick get the same ctime."""
    tick = 0.02 if ctime_ns % 10**9 else 2.0
    age = time.time() - ctime_ns / 1e9
    time.sleep(min(tick, max(0.0, tick - age)))


def _hash_parts(descriptor: int, size: int) -> str:
    whole, starts, batch = xxh3_128(), range(0, size, PART_BYTES), 4 * THREADS
    with ThreadPoolExecutor(THREADS) as pool:
        # In batches, because the process cannot exit until the pool's queue is empty.
        for first in range(0, len(starts), batch):
            for part in pool.map(partial(_hash_part, descriptor), starts[first : first + batch]):
                whole.update(part)
    return whole.hexdigest()


def _hash_part(descriptor: int, start: int) -> bytes:
    part = xxh3_128()
    for offset in range(start, start + PART_BYTES, READ_BYTES):
        part.update(os.pread(descriptor, READ_BYTES, offset))
    return part.digest()
