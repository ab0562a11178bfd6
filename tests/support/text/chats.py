"""Random valid chats, with a unique word in each part, and what their prompts must show."""

import json
import re
from itertools import count

from pipeline.messages.tokenize import Chat, Tool
from pipeline.tokenizer_proc.tool_history import NO_RESULT


class RandomChat:
    def __init__(self, random):
        self._random, self._numbers = random, count()
        self.once = []  # words that the prompt has exactly once, in any place
        self.shown = []  # words that it may repeat, as with a definition that is used twice
        self.types = []  # parameters' names, each with its types
        self.tools = [self._tool() for _ in range(random.choice([0, 1, 2]))]
        self.messages = [self._text("system", "developer") for _ in range(random.choice([0, 1, 2]))]
        for _ in range(random.randint(not self.messages, 6)):
            role = random.choice(["user"] * 4 + ["assistant"] * 2 + ["calls"] * 3 + ["system"])
            if role == "calls":
                self.messages += self._calls()
            else:
                self.messages.append(self._text(role, "developer" if role == "system" else role))

    def chat(self):
        return Chat(json.loads(json.dumps(self.messages)), self.tools)

    def check(self, prompt, open_turn, system_moves=False):
        """`open_turn` matches the end of a prompt after which the model speaks."""
        for word in self.once:
            assert prompt.count(word) == 1, f"{word} is there {prompt.count(word)} times"
        for word in self.shown:
            assert word in prompt, f"{word} is missing"
        for name, types in self.types:
            near = prompt[prompt.find(name) :][:400].lower()
            assert all(each in near for each in types), f"{name} lacks {types}"
        assert "['STRING" not in prompt, "a list of types is in Python's form"
        assert not re.search(r"\d{30}", prompt), "a marker is left"
        assert re.search(rf"(?:{open_turn})\Z", prompt, re.DOTALL), "the model's turn is not open"

        # A turn's calls may alternate with their results, so each kind is ordered separately.
        with_calls, with_results = [], []
        results = {m["tool_call_id"]: m["content"] for m in self.messages if m["role"] == "tool"}
        for message in self.messages:
            if message["role"] in ("system", "developer") and system_moves and not with_calls:
                continue
            if message["role"] != "tool" and message["content"]:
                with_calls.append(prompt.find(message["content"]))
                with_results.append(with_calls[-1])
            first, missing = len(with_calls), 0
            for call in message.get("tool_calls", ()):
                with_calls.append(prompt.find(call["function"]["name"]))
                if (result := results.get(call["id"])) is None:
                    missing += 1
                elif result:
                    with_results.append(place := prompt.find(result))
                    assert place > with_calls[-1], f"{result} is before its call"
                    gaps = prompt.count(NO_RESULT, with_calls[first], place)
                    assert gaps == missing, f"{result} is in the place of another call's result"
        for places in (with_calls, with_results):
            assert places == sorted(places), "the parts are out of order"

    def _word(self, kind, into=None):
        (self.once if into is None else into).append(word := f"{kind}{next(self._numbers)}w")
        return word

    def _content(self, kind, empty=0.1):
        return "" if self._random.random() < empty else self._word(kind)

    def _text(self, *roles):
        return {"role": (role := self._random.choice(roles)), "content": self._content(role)}

    def _calls(self):
        random, calls, results = self._random, [], []
        for _ in range(random.choice([1, 1, 2, 3])):
            form = random.choice(['{"p": "%s"}'] * 5 + ['{"p": "%s', '["%s"]', '"%s"'])
            function = {"name": self._word("f", self.shown), "arguments": form % self._word("arg")}
            id = f"call_{random.getrandbits(64):016x}"
            calls.append({"type": "function", "function": function, "id": id})
            if random.random() < 0.85:
                results.append({"role": "tool", "content": self._content("r"), "tool_call_id": id})
        random.shuffle(results)
        turn = {"role": "assistant", "content": self._content("said", 0.5), "tool_calls": calls}
        return [turn, *results]

    def _tool(self):
        definitions = {}
        properties = dict(self._property(definitions) for _ in range(self._random.randint(0, 2)))
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        schema |= {"$defs": definitions} if definitions else {}
        return Tool(self._word("tool"), self._word("about"), json.dumps(schema))

    def _property(self, definitions, depth=0):
        name = self._word("p", self.shown)
        kinds = ["plain", "plain", "list", "optional", "union", "enum", "ref", "array", "either"]
        match self._random.choice(kinds if depth < 2 else kinds[:6]):
            case "plain":
                schema, types = {"type": "boolean"}, ["boolean"]
            case "list":
                schema, types = {"type": ["string", "null"]}, ["string", "null"]
            case "optional":
                schema = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
                types = ["integer", "null"]
            case "union":
                schema = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
                types = ["integer", "string"]
            case "enum":
                schema, types = {"enum": [self._word("e", self.shown), 7]}, []
            case "either":
                options = [self._object(definitions, depth), {"const": self._word("c", self.shown)}]
                schema, types = {"oneOf": options}, []
            case kind:
                definitions[key := f"D{next(self._numbers)}"] = self._object(definitions, depth)
                schema, types = {"$ref": f"#/$defs/{key}"}, []
                if kind == "array":
                    schema = {"type": "array", "items": schema}
        self.types.append((name, types))
        return name, schema | {"description": self._word("d", self.shown)}

    def _object(self, definitions, depth):
        return {"type": "object", "properties": dict([self._property(definitions, depth + 1)])}
