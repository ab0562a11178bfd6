"""Prompts whose logits answer typed questions about one state.

A question's options, each followed by the end token, make a tree of tokens. The model is asked
only where that tree forks. The state comes first in every prompt, so it is prefilled once.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import takewhile

from pipeline.errors import RequestError
from pipeline.messages.tokenize import Chat, Fork, Questions, Tokenized
from pipeline.tokenizer_proc.prompts import Prompts

MAX_FORKS = 1024
LEAD = "Answer:"  # begins the reply, so that an option comes next, in the case that it was given
# Tokens may merge differently where the state meets the text around it.
SLACK = 4


def encode_questions(
    prompts: Prompts, asked: Questions, limit: int, done: Tokenized
) -> Generator[None, None, None]:
    """Fills in `done`, and pauses between prompts."""
    encoder, options, longest = prompts.encoder, [], 0
    lead = len(encoder.encode_text(LEAD, limit))
    for text, labels in asked.questions:
        options.append([encoder.encode_text(f"{LEAD} {label}", limit)[lead:] for label in labels])
        longest = max(longest, len(_encode(prompts, "", text, limit)) + max(map(len, options[-1])))
        yield
    room = limit - longest - SLACK
    state, count = encoder.cut(asked.state, max(room, 0))
    done.truncated = len(state) < len(asked.state)
    if room < 1 or (done.truncated and not asked.truncate):
        message = (
            f"The state has {count} tokens, and there is room for {max(room, 0)}: the context is "
            f"{limit} tokens, and the longest question takes {longest + SLACK}."
        )
        raise RequestError(message, "state", status=422, code="context_length_exceeded")

    for number, (text, _) in enumerate(asked.questions):
        prompt = _encode(prompts, state, text, limit)
        alike = map(int.__eq__, prompt, done.prompts[0] if done.prompts else ())
        done.prompt_tokens += len(prompt) - sum(takewhile(bool, alike))
        paths = {index: [*ids, prompts.end_token] for index, ids in enumerate(options[number])}
        # Every question gets a pass, even one with nothing to choose.
        for path, branches in list(_forks(paths)) or [([], {prompts.end_token: list(paths)})]:
            done.prompts.append(prompt + path)
            done.forks.append(Fork(number, branches))
        if len(done.forks) > MAX_FORKS:
            message = f"The options begin alike in over the limit of {MAX_FORKS} places."
            raise RequestError(message, "questions", status=422)
        yield


def _encode(prompts: Prompts, state: str, question: str, limit: int) -> list[int]:
    prompts.encoder.check_size(len(question), limit)
    message = {"role": "user", "content": f"Text: {state}\n\n{question}"}
    chat = Chat([message], variables='{"enable_thinking": false}')
    rendered = prompts.render(chat, limit)
    if prompts.chat_format.thinking and prompts.reasoning_after(rendered, chat) == "open":
        rendered += f"{prompts.chat_format.thinking[1]}\n\n"
    return prompts.encoder.encode_chat(rendered + LEAD, limit)


def _forks(paths: dict[int, list[int]]) -> Iterator[tuple[list[int], dict[int, list[int]]]]:
    """The tokens before each fork, and the options down each of its branches."""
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
