"""The private folder that holds every process's socket."""

import logging
import os
import shutil
import stat
import tempfile
import time

from pipeline.errors import StageDiedError

log = logging.getLogger(__name__)

# A cleaner that is still at work can make a few attempts fail.
RETRY_SECONDS = 1.0


class SocketFolder:
    def __init__(self) -> None:
        short_enough = len(os.fsencode(tempfile.gettempdir())) <= 60  # a socket's path has 107
        self.path = tempfile.mkdtemp(prefix="pipeline-", dir=None if short_enough else "/tmp")
        self._failing_since: float | None = None

    def restore(self) -> None:
        """Makes the folder again if it was removed. Each process then binds its socket again.

        Raises StageDiedError if there can be no private folder at this path any more.
        """
        try:
            self._restore()
        except OSError as error:
            if self._failing_since is None:
                self._failing_since = time.monotonic()
            if time.monotonic() - self._failing_since > RETRY_SECONDS:
                cause = f"the socket folder {self.path} cannot be made again: {error.strerror}"
                raise StageDiedError(cause) from None
        else:
            self._failing_since = None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _restore(self) -> None:
        if not os.path.lexists(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
            log.warning("the socket folder %s was removed, and has been made again", self.path)
        found = os.lstat(self.path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise StageDiedError(f"the socket folder {self.path} was replaced by something else")
        if stat.S_IMODE(found.st_mode) != 0o700:
            os.chmod(self.path, 0o700)
