"""The kinds of failure that are someone's to fix, and so get a message and no traceback."""

import math
from collections.abc import Mapping

MAX_REPLY_BYTES = 32 << 20  # of text, in JSON


class StartupError(Exception):
    """The server, or a model, cannot start. The message is one line that names the cause."""


class NoRoomError(StartupError):
    """A model does not fit beside those that are loaded."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class StageDiedError(Exception):
    """A child process ended and cannot come back, and so the server cannot go on."""


class RequestError(Exception):
    """One request cannot be served. The fields are what an API needs to say why."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        cause: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers
        self.cause = cause  # for the log and the metrics, where the status and code do not tell


def too_many_requests(message: str, code: str, wait_seconds: float) -> RequestError:
    headers = {"retry-after": str(max(1, math.ceil(wait_seconds)))}
    return RequestError(message, status=429, code=code, headers=headers)


def unexpected_failure() -> RequestError:
    message = "This request failed unexpectedly. The server's log has the cause."
    return RequestError(message, status=500)


def reply_too_large(param: str | None = None) -> RequestError:
    message = f"The reply's text would be over the limit of {MAX_REPLY_BYTES >> 20} MiB."
    return RequestError(
        f"{message} Ask for fewer choices or tokens.", param, code="reply_too_large"
    )


def context_overflow(limit: int, detail: str, param: str) -> RequestError:
    """LiteLLM and LangChain recognise an overflow by this wording and this code."""
    return RequestError(
        f"This model's maximum context length is {limit} tokens, output included, and {detail}.",
        param,
        code="context_length_exceeded",
    )
