"""One llguidance grammar for a whole reply: its reasoning, then its answer or its tool calls."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from pipeline.errors import RequestError
from pipeline.grammars.matchers import Matchers
from pipeline.grammars.protocol import Check
from pipeline.grammars.relaxing import relax
from pipeline.grammars.schemas import json_grammar
from pipeline.grammars.subschemas import Json
from pipeline.messages.tokenize import Constraint, Tool
from pipeline.text.chat_format import LLAMA_CALL, Markup

# With forcing, llguidance would make a control token of a literal that spells one. Free text is any
# bytes, since a thinking budget can close the reasoning in the middle of a character.
OPTIONS = '%llguidance {"no_forcing": true, "allow_invalid_utf8": true}'
TEXT = r"TEXT: /[^\xFF]*/"  # to llguidance, a control token begins with that byte
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def build_grammar(matchers: Matchers, check: Check) -> str:
    """Raises RequestError, naming the part at fault, unless it compiles."""
    try:
        matchers.load()
    except ValueError as error:
        raise RequestError(f"This model's output cannot be constrained: {error}") from None
    constraint, chat = check.constraint, check.chat
    tools = [tool for tool in chat.tools if chat.named in (None, tool.name)] if chat else []
    parts: list[tuple[str, str, Json]] = []  # each with its field, and what to call it
    if constraint:
        answer = _answer(matchers, constraint) | {"name": "answer"}
        parts.append((constraint.field, f"`{constraint.field}`", answer))
    for number, tool in enumerate(tools):
        part = _arguments(matchers, tool, check.loose_tools) | {"name": f"t{number}"}
        parts.append(("tools", f"The schema of {tool.name}", part))
    lark = {"lark_grammar": _reply_rules(matchers.model.markup, check, tools)}
    grammars = [lark, *(part for _, _, part in parts)]
    if problem := matchers.problem(*grammars):
        for field, subject, part in parts:
            if own := matchers.problem(part):
                raise _unusable(subject, own, field)
        raise _unusable("The constraint", problem, constraint.field if constraint else "tools")
    return json.dumps({"grammars": grammars})


def _reply_rules(markup: Markup, check: Check, tools: list[Tool]) -> str:
    constraint, chat, reasoning = check.constraint, check.chat, check.reasoning
    rules, choices = [TEXT], ["@answer"] if constraint else []
    if chat and tools:
        rules += _call_rules(markup, tools, chat.parallel and not chat.named)
        calls = f"{_literal(markup, markup.calls.opening)} calls"
        if LLAMA_CALL in markup.tokens and markup.family == "llama":
            calls = f"{_literal(markup, LLAMA_CALL)}? calls"
        if chat.must_call or constraint:
            choices = [calls] if chat.must_call else [*choices, calls]
        elif markup.calls.opening:
            rules.append(_text_until(markup, "preamble", markup.calls.opening))
            choices = ["TEXT", "preamble calls"]
        else:  # a call is bare JSON
            choices = [r"/\s*([^{\s\xFF][^\xFF]*)?/", calls]
    thought = ""
    if markup.thinking and reasoning != "none":
        opening, closing = markup.thinking
        text = "TEXT"
        if tools and (call := markup.calls.opening) and call not in markup.tokens:
            # A call inside the reasoning would be parsed, and no schema would have held it.
            rules.append(f"NO_CALL: TEXT & ~(TEXT {_quoted(call)} TEXT)")
            text = "NO_CALL"
        rules.append(_text_until(markup, "thought", closing, text))
        # Before an answer the gap is exact, since the answer may begin with newlines itself.
        gap = _literal(markup, markup.gap_after_thinking) if constraint else r"/\n\n?/?"
        thought = f"thought {gap}"
        if reasoning == "possible":
            thought = f"({_literal(markup, opening)} {thought})?"
    return "\n".join([OPTIONS, f"start: {thought} ({' | '.join(choices)})", *rules])


def _answer(matchers: Matchers, constraint: Constraint) -> Json:
    source = constraint.source
    try:
        match constraint.kind:
            case "json":
                return json_grammar(matchers, json.loads(source))
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(source, 'dw')}/"}
            case "choice":
                choices = " | ".join(map(_quoted, json.loads(source)))
                return {"lark_grammar": f"start: ONE\nONE: {choices}"}
            case "grammar":
                return {"lark_grammar": any_to_lark(source)}
    except MemoryError:
        raise
    except Exception as error:  # the converter from GBNF raises nothing narrower
        raise _unusable(f"`{constraint.field}`", str(error), constraint.field) from None


def _arguments(matchers: Matchers, tool: Tool, loose: bool) -> Json:
    if not (tool.strict or loose):
        return json_grammar(matchers, {"type": "object"})
    schema: Json = json.loads(tool.parameters) | {"type": "object"}
    no_other_keys = schema.keys() <= {"type", "properties", "title", "required"}
    if schema.get("properties") == {} and no_other_keys and not schema.get("required"):
        schema = NO_ARGUMENTS
    try:
        return json_grammar(matchers, schema) if tool.strict else relax(matchers, schema)
    except ValueError as error:
        raise _unusable(f"The schema of {tool.name}", str(error), "tools") from None


def _call_rules(markup: Markup, tools: list[Tool], parallel: bool) -> list[str]:
    """`calls` is what follows the first opening."""
    syntax = markup.calls

    def head(tool: Tool) -> str:
        text = syntax.head(tool.name)
        # A bare call begins as a JSON answer does. The lexer never goes back, so both must be
        # cut into the same pieces.
        pieces = [text] if syntax.opening else re.findall(r'"[^"]*"|[^"]+', text)
        return " ".join(_literal(markup, piece) for piece in pieces)

    named = " | ".join(f"{head(tool)} @t{number}" for number, tool in enumerate(tools))
    after = _literal(markup, syntax.after + syntax.closing)
    calls = "call"
    if parallel and syntax.separator is not None:
        again = syntax.separator + ("" if syntax.listed else syntax.opening)
        calls += f" ({_literal(markup, again)} call)*"
    return [
        f"call: ({named}) {after}",
        f'calls: "[" {calls} "]"' if syntax.listed else f"calls: {calls}",
    ]


def _text_until(markup: Markup, rule: str, marker: str, text: str = "TEXT") -> str:
    lazy = "" if marker in markup.tokens else "[lazy]"
    return f"{rule}{lazy}: {text} {_literal(markup, marker)}"


def _literal(markup: Markup, text: str) -> str:
    parts = markup.split(text)
    return " ".join(f"<[{part}]>" if isinstance(part, int) else _quoted(part) for part in parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _unusable(subject: str, reason: str, field: str) -> RequestError:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())[:300]
    return RequestError(f"{subject} is not valid, or not supported: {reason}", field)
