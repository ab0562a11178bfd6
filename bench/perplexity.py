"""Compare the perplexity of a text with and without int8, through the server's prompt logprobs."""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from openai import OpenAI

from common import local_server

WINDOW, WINDOWS = 4000, 12  # in characters


def default_text() -> str:
    """The paragraphs of Python's language reference, without its code and tables."""
    paragraphs = (each for text in topics.values() for each in text.split("\n\n"))
    prose = (each for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    return "\n\n".join(dict.fromkeys(" ".join(each.split()) for each in prose))


def logprobs(url: str, text: str) -> list[float]:
    values: list[float] = []
    with OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        for start in range(0, len(text), max(WINDOW, len(text) // WINDOWS)):
            prompt = text[start : start + WINDOW]
            reply = client.completions.create(
                model="", prompt=prompt, echo=True, logprobs=0, max_tokens=0
            )
            returned = reply.choices[0].logprobs
            assert returned
            assert returned.token_logprobs
            values += returned.token_logprobs[1:]
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    local_server.add_arguments(parser)
    arguments = parser.parse_args()
    text, results = arguments.text.read_text() if arguments.text else default_text(), []
    for quantization in ("none", "int8"):
        flags = ["--quantization", quantization, "--log-level", "error", *arguments.flags]
        with local_server.local_server(arguments.model_dir, flags) as server:
            values = logprobs(server.url, text)
        results.append(math.exp(-statistics.fmean(values)))
    plain, int8 = results
    print(
        f"{len(values)} tokens: {plain:.3f} as stored, {int8:.3f} at int8 ({int8 / plain - 1:+.2%})"
    )


if __name__ == "__main__":
    main()
