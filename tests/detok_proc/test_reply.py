"""The one parser of reasoning and tool calls, in every format, however its input is split."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.checkpoint.markup import MARKERS, SYNTAX, Markup
from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.detok_proc.reply import ReplyParser, Symbols
from pipeline.detok_proc.text import TextStream
from pipeline.messages import Parsing, TextOptions, merge_parts

VOCABULARY = Vocabulary([bytes([n]) for n in range(256)] + [b""] * len(MARKERS), False, {})
F = [("call", "f"), ("arguments", '{"a": 1}')]
G = [("call", "g"), ("arguments", "{}")]
HERMES_F = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
Q = '<|"|>'

CASES = [
    ("hermes", "Just text, a < b.\n", [("text", "Just text, a < b.\n")]),
    ("hermes", " \n", [("text", " \n")]),
    ("hermes", "<think>\nHm.\n</think>\n\n  Yes", [("reasoning", "Hm."), ("text", "  Yes")]),
    ("hermes", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
    ("hermes", f"<think>Hm.</think>\n\n{HERMES_F}", [("reasoning", "Hm."), *F]),
    (
        "hermes",
        f'Sure.\n{HERMES_F}\n<tool_call>{{"name": "g"}}</tool_call>\n',
        [("text", "Sure."), *F, *G],
    ),
    ("hermes", f"{HERMES_F}\nDone.", [*F, ("text", "Done.")]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', F),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', F),
    ("hermes", '<tool_call>{"name": "g", "arguments": null}', G),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>', F),
    (
        "hermes",
        '<tool_call>{"name":"f","arguments":{"a":"}\\"\\\\"}}',
        [F[0], ("arguments", '{"a":"}\\"\\\\"}')],
    ),
    ("gemma", "<|channel>thought\nHm.<channel|>Yes", [("reasoning", "Hm."), ("text", "Yes")]),
    ("gemma", '<|tool_call>call:f{"a": 1}<tool_call|><|tool_call>call:g{}<tool_call|>', F + G),
    (
        "gemma",
        f'<|tool_call>call:f{{a:{Q}x, "y"}}\n{Q},b c:[1.5,true,{{d:{Q}{Q}}}],e:None}}<tool_call|>',
        [F[0], ("arguments", '{"a":"x, \\"y\\"}\\n","b c":[1.5,true,{"d":""}],"e":null}')],
    ),
    ("llama", ' {"name": "f", "parameters": {"a": 1}}', F),
    ("llama", '{"type": "function", "name": "g", "parameters": {}}; more', G),
    ("llama", '{"name": "Bob", "age": 3}', [("text", '{"name": "Bob", "age": 3}')]),
    ("llama", '{"name": "f", "age": 3}', [("text", '{"name": "f", "age": 3}')]),
    ("llama", '{"parameters": {}, "name": "g"}', G),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}}}\n</tool_call>', G),
    ("llama", '{"city": "f"}', [("text", '{"city": "f"}')]),
    ("llama", ' Say {"name": "f"}', [("text", ' Say {"name": "f"}')]),
    ("mistral", 'Hm[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', [("text", "Hm"), *F, *G]),
    (
        "mistral-list",
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g"}]',
        F + G,
    ),
    ("generic", "Write <tool_call> and go on", [("text", "Write <tool_call> and go on")]),
]


def symbols(family, as_tokens):
    thinking = ("<|channel>thought", "<channel|>") if family == "gemma" else ("<think>", "</think>")
    tokens = {name: 256 + n for n, name in enumerate(MARKERS)} if as_tokens else {}
    return Symbols(Markup(family, thinking, tokens), VOCABULARY)


def parse(made, pieces, cut=False, **options):
    parser = ReplyParser(made, Parsing(**{"reasoning": "possible", "tools": ["f", "g"]} | options))
    parts = [part for piece in pieces for part in parser.feed(piece)]
    return [(p.kind, p.text) for p in merge_parts(parts + parser.feed("", last=True, cut=cut))]


@pytest.mark.parametrize(("family", "text", "expected"), CASES)
def test_what_models_write(family, text, expected):
    for as_tokens in {False, family != "generic"}:
        made = symbols(family, as_tokens)
        spelled = made.spell(text)
        assert parse(made, spelled) == expected
        for place in range(len(spelled) + 1):
            assert parse(made, [spelled[:place], spelled[place:]]) == expected


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize(("family", "text", "expected"), [c for c in CASES if c[2][:2] == F])
def test_a_call_that_is_cut_anywhere_leaks_no_markup(family, text, expected, as_tokens):
    made = symbols(family, as_tokens)
    spelled = made.spell(text.strip().removesuffix("\nDone."))
    for length in range(len(spelled)):
        parts = parse(made, [spelled[:length]], cut=True, must_call=True)
        for (kind, cut), (whole_kind, whole) in zip(parts, expected, strict=False):
            assert kind == whole_kind
            assert cut == whole or (kind == "arguments" and whole.startswith(cut))
        assert len(parts) <= len(expected)


FRAGMENTS = [
    *MARKERS,
    *'{}[]:,"\\ \n',
    "thought",
    "call:",
    '{"name": "f"',
    ', "arguments": ',
    "é",
    "<",
]
soup = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
flags = st.fixed_dictionaries(dict.fromkeys(["cut", "parallel", "formatted"], st.booleans()))


@given(st.sampled_from(list(SYNTAX)), st.booleans(), soup, flags)
def test_any_text_gives_the_same_parts_split_at_every_place(family, as_tokens, text, options):
    made = symbols(family, as_tokens)
    spelled = made.spell(text)
    whole = parse(made, [spelled], **options)
    assert parse(made, spelled, **options) == whole
    for place in range(len(spelled)):
        assert parse(made, [spelled[:place], spelled[place:]], **options) == whole
    for index, (kind, content) in enumerate(whole):
        assert content.encode()  # no stand-in for a token gets out
        assert kind != "arguments" or whole[index - 1][0] == "call"


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_c"]), inner)
    ),
    max_leaves=6,
)


@given(values)
def test_any_arguments_come_back_from_json_and_from_gemmas_notation(value):
    gemma, hermes = symbols("gemma", True), symbols("hermes", True)
    quote = gemma.spell(Q)

    def written(each):
        if isinstance(each, dict):
            return "{" + ",".join(f"{key}:{written(item)}" for key, item in each.items()) + "}"
        if isinstance(each, list):
            return f"[{','.join(map(written, each))}]"
        return quote + each + quote if isinstance(each, str) else json.dumps(each)

    arguments = {"x": value}
    for made, opening, call in (
        (gemma, "<|tool_call>", f"call:f{written(arguments)}"),
        (gemma, "<|tool_call>", f"call:f{json.dumps(arguments)}"),
        (hermes, "<tool_call>", json.dumps({"name": "f", "arguments": arguments})),
    ):
        [name, (_, text)] = parse(made, [made.spell(opening), call])
        assert (name, json.loads(text)) == (F[0], arguments)


def test_an_answer_that_only_begins_like_a_call_survives_a_cut():
    text = '{"name": "Alice Wonder'
    assert parse(symbols("llama", True), text, cut=True) == [("text", text)]


def test_a_constrained_answer_keeps_its_own_newlines():
    parts = parse(symbols("hermes", False), "<think>a</think>\n\n\nb", formatted=True)
    assert parts == [("reasoning", "a"), ("text", "\nb")]


def test_mistrals_call_id_is_no_part_of_the_name():
    made = symbols("mistral", True)
    assert parse(made, made.spell('[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}')) == F


def test_a_marker_that_is_a_token_is_only_text_when_spelled_out():
    assert parse(symbols("hermes", True), [HERMES_F]) == [("text", HERMES_F)]


def test_a_constrained_answer_is_never_searched_for_calls():
    answer = json.dumps({"note": HERMES_F})
    assert parse(symbols("generic", False), answer, formatted=True) == [("text", answer)]
    assert parse(symbols("generic", False), HERMES_F * 2, formatted=True) == F + F


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"<think>a</think>{HERMES_F}ba!", {}, [("reasoning", "a"), *F, ("text", "b")]),
        (HERMES_F * 2, {"parallel": False}, F),
    ],
)
def test_stop_strings_end_only_text_and_one_call_can_be_the_limit(text, options, expected):
    parsing = Parsing("possible", ["f"], **options)
    stream = TextStream(VOCABULARY, symbols("generic", False), TextOptions(["a"], parsing=parsing))
    parts, finish, tokens = [], None, iter(text.encode())
    while not finish:
        more, finish = stream.push(next(tokens), None)
        parts += more
    assert ([(part.kind, part.text) for part in merge_parts(parts)], finish) == (expected, "stop")


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", "<think>a\n\nb🌶</think>ok", ["open"] * 9 + ["closed", None, None]),
        ("gemma", "<|channel>thought<channel|>a", ["open"] * 8 + ["closed", None]),
        ("hermes", "<b>", [None] * 3),
    ],
)
def test_every_token_of_the_reasoning_is_marked(family, text, expected):
    made = symbols(family, True)
    stream = TextStream(VOCABULARY, made, TextOptions(parsing=Parsing("possible")))
    marks = []
    for part in made.markup.split(text):
        for token in [part] if isinstance(part, int) else part.encode():
            stream.push(token, None)
            marks.append(stream.reasoning)
    assert marks == expected
