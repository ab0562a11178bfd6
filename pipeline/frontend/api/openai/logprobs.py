"""Logprobs in OpenAI's two formats."""

from collections.abc import Sequence
from typing import Any

from pipeline.frontend.yielding import encode_list
from pipeline.messages.outputs import PieceLogprobs


async def for_chat(logprobs: Sequence[PieceLogprobs]) -> dict[str, Any]:
    def entry(piece: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _token(piece), "logprob": logprob, "bytes": list(piece)}

    def with_alternatives(score: PieceLogprobs) -> dict[str, Any]:
        top = [entry(*each) for each in score.top]
        return entry(score.piece, score.logprob) | {"top_logprobs": top}

    return {"content": await encode_list(logprobs, with_alternatives), "refusal": None}


async def for_completion(logprobs: Sequence[PieceLogprobs]) -> dict[str, Any]:
    return {
        "tokens": [_token(score.piece) for score in logprobs],
        "token_logprobs": [score.logprob for score in logprobs],
        "top_logprobs": await encode_list(logprobs, _alternatives),
        "text_offset": [score.offset for score in logprobs],
    }


def _alternatives(score: PieceLogprobs) -> dict[str, float] | None:
    """Returns the top logprobs and the token's. Of two spelled alike, the likelier stays."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for piece, logprob in (*score.top, (score.piece, score.logprob)):
        alternatives.setdefault(_token(piece), logprob)
    return alternatives


def _token(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # a replacement mark would make all such tokens alike
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
