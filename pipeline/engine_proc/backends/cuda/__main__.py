"""Says why this back end cannot run here, if so. The supervisor asks, as it never loads torch."""

import sys

from pipeline.engine_proc.backends.cuda import require_cuda
from pipeline.errors import StartupError

if __name__ == "__main__":
    try:
        require_cuda()
    except StartupError as error:
        sys.exit(str(error))
