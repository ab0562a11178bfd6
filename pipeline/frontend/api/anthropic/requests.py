"""The request bodies of the Messages API."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend.api.anthropic.content import (
    Content,
    Conversation,
    ToolDefinition,
    count_blocks,
)
from pipeline.frontend.api.common import chat
from pipeline.frontend.api.common.chat import Effort
from pipeline.frontend.api.common.constraints import Format
from pipeline.frontend.requests.generation import Generation, Options, StopStrings
from pipeline.messages.tokenize import Chat

# Claude Code starts its system prompt with this line. It differs each time, and would leave
# nothing after it for the prefix cache.
BILLING = re.compile(r"^x-anthropic-billing-header.*\n?", re.MULTILINE)


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content
    clear_at: Literal["next_user_message", "never"] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] | None = None
    budget_tokens: chat.TokenBudget | None = None


class _OutputConfig(Struct):
    format: Format | None = None
    effort: Effort | None = None
    task_budget: None = None  # only Anthropic's models are trained to pace a task


class CountBody(Options, kw_only=True):
    """A request to /v1/messages/count_tokens."""

    messages: Annotated[list[_Message], chat.Items]
    model: str | None = None
    system: Content | None = None
    tools: Annotated[list[ToolDefinition], chat.MAX_TOOLS] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None  # the earlier name of output_config.format
    # These do not change a count, but some clients send a whole request to be counted.
    max_tokens: int | None = None
    stop_sequences: StopStrings | None = None

    def chat(self) -> Chat:
        contents = [self.system, *(message.content for message in self.messages)]
        chat.check_items(sum(map(count_blocks, contents)), "messages")
        conversation = Conversation(self.tools or [])
        system = BILLING.sub("", conversation.text(self.system, "system"))
        roles = enumerate(message.role for message in self.messages)
        last_user = max((index for index, role in roles if role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if not (message.clear_at == "next_user_message" and index < last_user):
                conversation.add(message.role, message.content, f"messages[{index}].content")
        turns = conversation.turns()
        if system:
            turns.insert(0, {"role": "system", "content": system})
        if not turns:
            raise RequestError("`messages` has no content.", "messages")

        last = turns[-1]
        prefill = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        variables = chat.thinking_variables((self.output_config or _OutputConfig()).effort)
        variables["enable_thinking"] = bool(self.thinking and self.thinking.type != "disabled")
        prompt = Chat(turns, variables=chat.as_json(variables))
        prompt.ending = "continue" if prefill else "reply"
        tools = conversation.tools()
        choice = self.tool_choice or _ToolChoice("auto")
        mode = {"any": "required", "tool": "named"}.get(choice.type, choice.type)
        only = [choice.name or ""] if mode == "named" else None
        return chat.with_tools(prompt, tools, mode, only, not choice.disable_parallel_tool_use)


class MessagesBody(CountBody, kw_only=True):
    """A request to /v1/messages."""

    max_tokens: Annotated[int, Meta(ge=1)]
    stream: bool | None = None

    def generation(self) -> Generation:
        self.stop = [*(self.stop_sequences or ()), *self.stops]
        output_format = (self.output_config and self.output_config.format) or self.output_format
        return Generation(
            prompts=self.chat(),
            options=self.single(),
            max_tokens=self.max_tokens,
            clamps=True,  # it is required, so agents send the most that any model allows
            constraint=output_format.constraint("output_config") if output_format else None,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            prompt_field="messages",
        )
