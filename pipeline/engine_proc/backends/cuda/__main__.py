"""Exits with the reason why CUDA is unusable, if any, for the supervisor, which has no torch."""

import sys

from pipeline.engine_proc.backends.cuda import require_cuda
from pipeline.errors import StartupError

if __name__ == "__main__":
    try:
        require_cuda()
    except StartupError as error:
        sys.exit(str(error))
