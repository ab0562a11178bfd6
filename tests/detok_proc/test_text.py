import msgspec
import pytest
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pipeline.detok_proc.detokenizer import Detokenizer
from pipeline.detok_proc.stop_strings import StopList, StopStrings
from pipeline.messages.outputs import Delta, Deltas, NewSequence, Output, Part, StepOutput
from pipeline.messages.requests import TextOptions
from pipeline.storage.in_flight import InFlightRecord
from pipeline.text.chat_format import ChatFormat
from pipeline.text.vocabulary import Vocabulary, read_vocabulary
from tests.support.text.parsing import make_stream
from tests.support.text.properties import for_all

BYTES = Vocabulary([bytes([byte]) for byte in range(256)], adds_prefix_space=False, names={})


def pieces_of(vocabulary, tokens, **options):
    """The text of each token, up to the finish, and the finish reason."""
    stream, texts = (make_stream(vocabulary, ChatFormat(), TextOptions(**options)), [])
    for index, token in enumerate(tokens, 1):
        parts, finish = stream.push(token, "length" if index == len(tokens) else None)
        texts.append("".join(part.text for part in parts))
        if finish:
            return texts, finish
    return texts, None


def text_of(vocabulary, tokens, **options):
    return "".join(pieces_of(vocabulary, tokens, **options)[0])


@pytest.fixture(scope="module")
def byte_level(smollm):
    return read_vocabulary(smollm, 49152)


@pytest.fixture(scope="module")
def spm(sentencepiece):
    oracle = AutoTokenizer.from_pretrained(sentencepiece)
    return read_vocabulary(sentencepiece, len(oracle) + 5), oracle


@pytest.mark.slow
def test_every_byte_level_token_decodes_as_in_transformers(byte_level, hf_tokenizer):
    singles = [[token] for token in range(49152)]
    expected = hf_tokenizer.backend_tokenizer.decode_batch(singles)
    assert [text_of(byte_level, single) for single in singles] == expected


@for_all(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_any_byte_level_ids_decode_as_in_transformers(byte_level, hf_tokenizer, tokens):
    assert text_of(byte_level, tokens) == hf_tokenizer.decode(tokens, skip_special_tokens=True)


@for_all(
    prompt=st.sampled_from(["The capital of France is", "Hi ", "你"]),
    rest=st.lists(st.sampled_from([" Paris", " ", "\n", "ď你好🌶", "the"]) | st.text(max_size=2)),
)
def test_sentencepiece_keeps_a_leading_space_only_after_a_prompt(spm, prompt, rest):
    vocabulary, oracle = spm
    ids, start = oracle.encode(prompt + "".join(rest)), len(oracle.encode(prompt))
    whole, before = (oracle.decode(part, skip_special_tokens=True) for part in (ids, ids[:start]))
    assert text_of(vocabulary, ids[start:]) == whole[len(before) :]
    assert text_of(vocabulary, ids, continues_prompt=False) == whole


def test_an_id_past_the_tokenizer_has_no_text(spm):
    vocabulary, oracle = spm
    assert text_of(vocabulary, [len(oracle) + 4]) == ""


@for_all(data=st.binary(max_size=20) | st.text().map(str.encode), cut=st.integers(0, 40))
def test_any_bytes_cut_anywhere_decode_as_a_whole_would(data, cut):
    assert text_of(BYTES, data[:cut]) == data[:cut].decode(errors="replace")


def test_a_character_is_sent_as_soon_as_it_is_whole():
    assert pieces_of(BYTES, "ď你a".encode())[0] == ["", "ď", "", "", "你", "a"]


letters = st.text("abé", max_size=5)


@for_all(parts=st.lists(letters, max_size=8), stops=st.lists(letters.filter(bool), max_size=4))
def test_stop_strings_match_a_plain_search_however_text_is_split(parts, stops):
    stops = stops or ["z"]
    scanner, seen, sent = StopStrings(StopList(stops)), "", ""
    for part in parts:
        seen += part
        text, stopped = scanner.scan(part)
        sent += text
        matches = [(seen.find(stop) + len(stop), seen.find(stop)) for stop in stops if stop in seen]
        assert stopped == bool(matches)
        if stopped:
            assert sent == seen[: min(matches)[1]]
            return
        suffixes = (seen[start:] for start in range(len(seen) + 1))
        assert scanner.held == next(s for s in suffixes if any(x.startswith(s) for x in stops))
        assert sent + scanner.held == seen


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("one STOP two", {}, ("one ", "stop")),
        ("one STOP", {}, ("one ", "stop")),
        ("one STO", {}, ("one STO", "length")),
        ("STOP and STOP", {"min_tokens": 4}, ("STOP and ", "stop")),
    ],
)
def test_stop_strings_at_the_end_and_before_min_tokens(text, options, expected):
    texts, finish = pieces_of(BYTES, text.encode(), stop=["STOP"], **options)
    assert ("".join(texts), finish) == expected


def test_a_stop_token_counts_and_has_no_text():
    stream = make_stream(BYTES, ChatFormat(), TextOptions(stop=["ab"]))
    assert [stream.push(97, None), stream.push(98, "stop")] == [
        ([], None),
        ([Part("text", "a")], "stop"),
    ]
    assert stream.tokens == 2


def test_the_stage_routes_by_id_frees_state_and_drops_unknown_ids():
    stage = Detokenizer("d", "e", BYTES, ChatFormat(), InFlightRecord())
    options = msgspec.Raw(msgspec.msgpack.encode(TextOptions(stop=["!"])))
    opened = [NewSequence("a/1", options), NewSequence("b/1", options)]
    outputs = [
        Output("a/1", 104, None, 16),
        Output("b/1", 33),
        Output("b/1", 104),
        Output("c/9", 1),
    ]
    assert stage.handle(StepOutput("e", opened, outputs)) == [
        ("a", Deltas([Delta("a/1", 104, [Part("text", "h")], 16)])),
        ("b", Deltas([Delta("b/1", 33, [], 0, "stop", None, "!")])),
    ]
    assert stage.stats() == {"streams": 1}
    stage.handle(StepOutput("e", [], [Output("a/1", None, "abort"), Output("b/1", None, "abort")]))
    assert stage.stats() == {"streams": 0}


def test_a_request_that_raises_fails_alone():
    stage = Detokenizer("d", "e", BYTES, ChatFormat(), InFlightRecord())
    good, bad = (msgspec.Raw(msgspec.msgpack.encode(each)) for each in (TextOptions(), 7))
    opened = [NewSequence("f/0", bad), NewSequence("f/1", good), NewSequence("f/2", good)]
    outputs = [Output("f/0", 104), Output("f/1", 10**6), Output("f/2", 104)]
    [(_, reply)] = stage.handle(StepOutput("e", opened, outputs))
    assert [(each.parts, each.finish) for each in reply.deltas] == [([], "error")] * 2 + [
        ([Part("text", "h")], None)
    ]
    assert stage.stats() == {"streams": 1}
