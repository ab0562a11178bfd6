"""The prompts for typed questions."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from pipeline.errors import RequestError
from pipeline.messages.tokenize import Chat, Fork, Questions, Tokenized
from pipeline.tokenizer_proc.prompts import PromptBuilder

MAX_FORKS = 1024
PREFIX = "Answer:"  # begins the reply, so that an option comes next with its own letter case
# Tokens may merge differently where the state meets the text around it.
BOUNDARY_SLACK = 4


def encode_questions(
    builder: PromptBuilder, request: Questions, limit: int, result: Tokenized
) -> Iterator[None]:
    """Builds the prompts whose logits answer typed questions about one state.

    A question's options, each followed by the end token, form a trie. There is a prompt only where
    the trie forks. The state comes first in every prompt, so it is prefilled once.
    """
    encoder, options, longest = builder.encoder, [], 0
    skip = len(encoder.encode_text(PREFIX, limit))
    for text, labels in request.questions:
        options.append([encoder.encode_text(f"{PREFIX} {label}", limit)[skip:] for label in labels])
        longest = max(longest, len(_prompt(builder, "", text, limit)) + max(map(len, options[-1])))
        yield
    room = limit - longest - BOUNDARY_SLACK
    state, count = encoder.truncate(request.state, max(room, 0))
    result.truncated = len(state) < len(request.state)
    if room < 1 or (result.truncated and not request.truncate):
        message = (
            f"The state has {count} tokens, and there is room for {max(room, 0)}: the context is "
            f"{limit} tokens, and the longest question takes {longest + BOUNDARY_SLACK}."
        )
        raise RequestError(message, "state", status=422, code="context_length_exceeded")

    for number, (text, _) in enumerate(request.questions):
        prompt = _prompt(builder, state, text, limit)
        equal = map(int.__eq__, prompt, result.prompts[0] if result.prompts else ())
        result.prompt_tokens += len(prompt) - sum(takewhile(bool, equal))
        paths = {index: [*ids, builder.end_token] for index, ids in enumerate(options[number])}
        # Every question gets a forward pass, even if its options never fork.
        for path, branches in list(_forks(paths)) or [([], {builder.end_token: list(paths)})]:
            result.prompts.append(prompt + path)
            result.forks.append(Fork(number, branches))
        if len(result.forks) > MAX_FORKS:
            message = f"The options begin alike in over the limit of {MAX_FORKS} places."
            raise RequestError(message, "questions", status=422)
        yield


def _prompt(builder: PromptBuilder, state: str, question: str, limit: int) -> list[int]:
    builder.encoder.check_size(len(question), limit)
    message = {"role": "user", "content": f"Text: {state}\n\n{question}"}
    chat = Chat([message], variables='{"enable_thinking": false}')
    rendered = builder.render(chat, limit)
    if builder.chat_format.thinking and builder.reasoning_after(rendered, chat) == "open":
        rendered += f"{builder.chat_format.thinking[1]}\n\n"
    return builder.encoder.encode_chat(rendered + PREFIX, limit)


def _forks(paths: dict[int, list[int]]) -> Iterator[tuple[list[int], dict[int, list[int]]]]:
    """Yields the tokens before each fork, and the options on each of its branches."""
    pending = [(0, list(paths))]
    while pending:
        depth, options = pending.pop()
        branches = defaultdict(list)
        for option in options:
            branches[paths[option][depth]].append(option)
        if len(branches) > 1:
            yield paths[options[0]][:depth], branches
        for group in branches.values():
            if len(group) > 1 and all(len(paths[option]) > depth + 1 for option in group):
                pending.append((depth + 1, group))
