"""From a chat to its prompt."""

import json
import secrets
from pathlib import Path

import msgspec

from pipeline.checkpoint.model import Model
from pipeline.errors import RequestError
from pipeline.messages import Chat, Reasoning
from pipeline.telemetry.spans import recorder
from pipeline.tokenizer_proc.conversation import for_template
from pipeline.tokenizer_proc.encoder import Encoder
from pipeline.tokenizer_proc.loading import load_tokenizer
from pipeline.tokenizer_proc.template import ChatTemplate


class Prompts:
    def __init__(self, model: Model) -> None:
        self.encoder = Encoder(load_tokenizer(Path(model.folder)), model.markup.tokens)
        self.markup = model.markup
        declared = self.encoder.token_id(model.special_tokens.get("eos_token", ""))
        self.end_token = min(model.eos_token_ids, default=0) if declared is None else declared
        source = model.chat_template
        self._template = ChatTemplate(source, model.special_tokens) if source else None
        self._cut = secrets.token_hex(12)
        closing = self.markup.thinking[1] if self.markup.thinking else ""
        self.reasoning_end = self.encoder.encode_chat(closing, limit=100)

    def encode(self, chat: Chat, limit: int) -> tuple[list[int], Reasoning]:
        self.encoder.check_size(len(msgspec.msgpack.encode(chat)), limit)
        with recorder.span("render the template"):
            rendered = self.render(chat)
        return self.encoder.encode_chat(rendered, limit), self.reasoning_after(rendered, chat)

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        messages, tools = for_template(chat, self.markup.family, self.encoder.shield)
        variables = self.encoder.shield(json.loads(chat.variables))
        if chat.ending != "continue":
            return self._template.render(messages, tools, chat.ending == "reply", variables)
        messages[-1]["content"] += f"{self._cut} "
        rendered = self._template.render(messages, tools, False, variables)
        before, found, after = rendered.rpartition(self._cut)
        if not found:
            raise RequestError("The chat template drops the message to continue.", "messages")
        return before if after.startswith(" ") else before.rstrip()  # the template trims

    def reasoning_after(self, rendered: str, chat: Chat) -> Reasoning:
        if not self.markup.thinking:
            return "none"
        opening, closing = self.markup.thinking
        end = rendered[-200:].rstrip()
        if end.endswith(opening):
            return "open"
        return "none" if end.endswith(closing) or chat.ending == "continue" else "possible"
