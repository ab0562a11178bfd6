"""The private folder that holds every process's socket."""

import logging
import math
import os
import shutil
import stat
import tempfile
import time

from pipeline.errors import StageDiedError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0  # a tmp cleaner that is still running can make a few attempts fail


class SocketFolder:
    """A temporary folder with mode 0700, which is recreated if a tmp cleaner removes it."""

    def __init__(self) -> None:
        short_enough = len(os.fsencode(tempfile.gettempdir())) <= 60  # sun_path holds 107 bytes
        self.path = tempfile.mkdtemp(prefix="pipeline-", dir=None if short_enough else "/tmp")
        self._give_up_at = math.inf

    def restore(self) -> None:
        """Recreates the folder if it was removed. Each process then rebinds its socket.

        Raises StageDiedError if this path can no longer be a private folder.
        """
        try:
            if not os.path.lexists(self.path):
                os.makedirs(self.path, 0o700, exist_ok=True)
                log.warning("the socket folder %s was removed, and has been made again", self.path)
            found = os.lstat(self.path)
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                cause = f"the socket folder {self.path} was replaced by something else"
                raise StageDiedError(cause)
            if stat.S_IMODE(found.st_mode) != 0o700:
                os.chmod(self.path, 0o700)
            self._give_up_at = math.inf
        except OSError as error:
            self._give_up_at = min(self._give_up_at, time.monotonic() + RETRY_SECONDS)
            if time.monotonic() > self._give_up_at:
                cause = f"the socket folder {self.path} cannot be made again: {error.strerror}"
                raise StageDiedError(cause) from None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
