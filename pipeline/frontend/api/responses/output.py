"""The kinds of item in a response's output, each with the events that build it."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec

from pipeline.frontend.api.common.chat import Json, is_object
from pipeline.frontend.api.responses.store import item_id
from pipeline.frontend.api.responses.tools import TOOL_SEARCH, Callee, custom_input
from pipeline.frontend.http.handlers import new_id


def response_event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}


class OutputItem:
    """An item that is being streamed. Events share its dict: encode each before taking the next."""

    prefix: ClassVar[str]  # of its id
    has_status = True  # whether OpenAI's type has `status`. An incomplete item always has it

    def __init__(self, response_id: str, index: int, **fields: object) -> None:
        self.item: Json = {"id": item_id(self.prefix, response_id, index), **fields}
        self.item["status"] = "in_progress"
        self._index = index
        self._texts: list[str] = []

    def open(self) -> Iterator[Json]:
        yield response_event("output_item.added", output_index=self._index, item=self.item)
        yield from self._opened()

    def add(self, text: str) -> Iterator[Json]:
        self._texts.append(text)
        yield from self._deltas(text)

    def refresh(self) -> None:
        """Puts the text so far in the item."""
        self._fill("".join(self._texts))

    def close(self, cut_short: bool) -> Iterator[Json]:
        self._fill(text := "".join(self._texts))
        yield from self._closed(text)
        self.item["status"] = "completed" if self._is_whole(text, cut_short) else "incomplete"
        if self.item["status"] == "completed" and not self.has_status:
            del self.item["status"]
        yield response_event("output_item.done", output_index=self._index, item=self.item)

    def _event(self, name: str, **fields: object) -> Json:
        return response_event(name, item_id=self.item["id"], output_index=self._index, **fields)

    def _fill(self, text: str) -> None:
        raise NotImplementedError

    def _opened(self) -> list[Json]:
        return []

    def _deltas(self, text: str) -> list[Json]:
        return []

    def _closed(self, text: str) -> list[Json]:
        return []

    def _is_whole(self, text: str, cut_short: bool) -> bool:
        return not cut_short


class _TextItem(OutputItem):
    # For each list that holds the text: its part's type, and the names of its part and text events.
    lists: dict[str, tuple[str, str, str]]
    part_fields: ClassVar[Json] = {}  # constants in each part
    text_fields: ClassVar[Json] = {}  # constants in each text event

    def _fill(self, text: str) -> None:
        for key, (kind, _, _) in self.lists.items():
            self.item[key] = [{"type": kind, "text": text, **self.part_fields}]

    def _opened(self) -> list[Json]:
        self._fill("")
        return self._part_events("added")

    def _deltas(self, text: str) -> list[Json]:
        return self._text_events("delta", delta=text)

    def _closed(self, text: str) -> list[Json]:
        return self._text_events("done", text=text) + self._part_events("done")

    def _part_events(self, stage: str) -> list[Json]:
        return [
            self._event(f"{name}.{stage}", **{f"{key}_index": 0}, part=self.item[key][0])
            for key, (_, name, _) in self.lists.items()
        ]

    def _text_events(self, stage: str, **fields: object) -> list[Json]:
        return [
            self._event(f"{name}.{stage}", **{f"{key}_index": 0}, **fields, **self.text_fields)
            for key, (_, _, name) in self.lists.items()
        ]


class Message(_TextItem):
    """The assistant's text."""

    prefix = "msg"
    part_fields: ClassVar[Json] = {"annotations": [], "logprobs": []}
    text_fields: ClassVar[Json] = {"logprobs": []}

    def __init__(self, response_id: str, index: int) -> None:
        super().__init__(response_id, index, type="message", role="assistant", content=[])
        self.lists = {"content": ("output_text", "content_part", "output_text")}


class Reasoning(_TextItem):
    """The model's reasoning. It can also be the summary, since some clients read only that."""

    prefix = "rs"

    def __init__(self, response_id: str, index: int, summarized: bool) -> None:
        super().__init__(response_id, index, type="reasoning", summary=[], content=[])
        self.lists = {"content": ("reasoning_text", "content_part", "reasoning_text")}
        if summarized:
            names = "summary_text", "reasoning_summary_part", "reasoning_summary_text"
            self.lists["summary"] = names


class _Call(OutputItem):
    type: ClassVar[str]

    def __init__(self, response_id: str, index: int, callee: Callee) -> None:
        super().__init__(response_id, index, type=self.type, call_id=new_id("call_"))
        self.item |= self._address(callee)
        self._fill("")

    def _address(self, callee: Callee) -> Json:
        return {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})

    def _is_whole(self, text: str, cut_short: bool) -> bool:
        return is_object(text)


class _FunctionCall(_Call):
    prefix = "fc"
    type = "function_call"

    def _fill(self, text: str) -> None:
        self.item["arguments"] = text

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closed(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.done", arguments=text)]


class _CustomCall(_Call):
    """A custom tool's call. Its input is inside the model's JSON, so it is sent once complete."""

    prefix = "ctc"
    type = "custom_tool_call"
    has_status = False

    def _fill(self, text: str) -> None:
        self.item["input"] = custom_input(text) or ""

    def _closed(self, text: str) -> list[Json]:
        if custom_input(text) is None:
            self.item["input"] = text
        return [
            self._event("custom_tool_call_input.delta", delta=self.item["input"]),
            self._event("custom_tool_call_input.done", input=self.item["input"]),
        ]

    def _is_whole(self, text: str, cut_short: bool) -> bool:
        return custom_input(text) is not None


class _SearchCall(_Call):
    prefix = "tsc"
    type = "tool_search_call"

    def _address(self, callee: Callee) -> Json:
        return {"execution": "client"}

    def _fill(self, text: str) -> None:
        # A raw newline would end the event's line. JSON has them only between its values.
        one_line = text.replace("\n", " ").replace("\r", " ")
        self.item["arguments"] = msgspec.Raw(one_line.encode()) if is_object(text) else text


CALLS = {"function": _FunctionCall, "custom": _CustomCall, TOOL_SEARCH: _SearchCall}
