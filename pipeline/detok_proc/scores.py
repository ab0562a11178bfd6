"""Echoed prompts, and the text that goes with each logprob."""

import codecs

from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.messages import Echo, Score, ScoredPiece


def describe(vocabulary: Vocabulary, score: Score, offset: int) -> ScoredPiece:
    top = [(vocabulary.spelling(token), logprob) for token, logprob in score.top]
    return ScoredPiece(vocabulary.spelling(score.token), offset, score.logprob, top)


def echo_prompt(
    vocabulary: Vocabulary, echo: Echo, scores: list[Score]
) -> tuple[str, list[ScoredPiece]]:
    """The prompt's text and, if it was scored, an entry for each of its tokens."""
    if not echo.scored and (echo.text or not vocabulary.pads_text):  # the quick way
        return echo.text or b"".join(map(vocabulary.spelling, echo.prompt)).decode(
            errors="replace"
        ), []
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    texts, offsets, length = [], [], 0
    for token in echo.prompt:
        piece = vocabulary.spelling(token)
        if token in vocabulary.names:
            if echo.text is not None and not echo.text.startswith(piece.decode(), length):
                piece = b""  # such as a BOS that the tokenizer added
        elif vocabulary.pads_text and not length:
            piece = piece.removeprefix(b" ")
        offsets.append(length)
        texts.append(utf8.decode(piece))
        length += len(texts[-1])
    text = "".join(texts) + utf8.decode(b"", final=True) if echo.text is None else echo.text
    if not echo.scored:
        return text, []
    first = ScoredPiece(vocabulary.spelling(echo.prompt[0]), 0, None, [])
    rest = zip(scores, offsets[1:], strict=False)
    return text, [first, *(describe(vocabulary, each, min(at, len(text))) for each, at in rest)]
