import json
import math

import pytest
from transformers import GenerationConfig

from pipeline.checkpoint.generation import UNSUPPORTED, SamplingDefaults, read_generation_config
from pipeline.errors import StartupError
from pipeline.messages.requests import TokenRules
from tests.support.checkpoints import edit_json

RULES = "suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias no_repeat_ngram_size"
# These leave the tokens of a reply as they are, or act only beside a key that is refused.
HARMLESS = """
    _from_model_config transformers_version bos_token_id pad_token_id decoder_start_token_id
    early_stopping length_penalty diversity_penalty num_beam_groups low_memory
    use_cache cache_implementation cache_config max_cache_len prefill_chunk_size
    compile_config disable_compile continuous_batching_config
    renormalize_logits remove_invalid_values num_return_sequences return_dict_in_generate
    output_attentions output_hidden_states output_scores output_logits
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight prompt_lookup_num_tokens max_matching_ngram_size
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(**config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return read_generation_config(tmp_path, 100, frozenset([2]))

    return write_and_read


def test_every_key_that_transformers_has_is_accounted_for():
    applied = [*SamplingDefaults.__struct_fields__, *RULES.split(), "eos_token_id"]
    assert not set(vars(GenerationConfig())) - {*applied, *UNSUPPORTED, *HARMLESS.split()}


def test_keys_at_their_defaults_change_nothing(read):
    written_out = vars(GenerationConfig()) | GenerationConfig._get_default_generation_params()
    assert read(**written_out)[1] is None
    assert read(suppress_tokens=[], bad_words_ids=[[2]], custom=1) == (SamplingDefaults(), None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 0.9),
        ("eta_cutoff", 0.001),
        ("forced_eos_token_id", 0),
        ("forced_bos_token_id", 1),
        ("token_healing", True),
        ("exponential_decay_length_penalty", [5, 1.5]),
        ("watermarking_config", {}),
        ("bad_words_ids", [[1, 100]]),
        ("bad_words_ids", [[]]),
        ("bad_words_ids", [1]),
        ("sequence_bias", [[[100], 1.0]]),
        ("sequence_bias", [[[1], math.nan]]),
        ("sequence_bias", [[[1], math.inf]]),
        ("suppress_tokens", "1"),
        ("stop_strings", ""),
        ("min_new_tokens", -1),
    ],
)
def test_an_unsupported_or_invalid_key_is_refused_by_name(read, key, value):
    with pytest.raises(StartupError, match=rf"generation_config\.json.*{key}"):
        read(**{key: value})


def test_a_ban_that_transformers_saved_as_a_bias_is_read(tmp_path):
    GenerationConfig(sequence_bias=[[[4, 5], -math.inf], [[6], 2.0]]).save_pretrained(tmp_path)
    rules = read_generation_config(tmp_path, 100, frozenset())[1]
    assert rules == TokenRules(sequence_bias=(((6,), 2.0),), banned=((4, 5),))


def test_total_lengths_count_the_prompt_and_new_token_limits_override_them(read):
    defaults, _ = read(min_length=10, max_length=30)
    assert [defaults.min_tokens(prompt) for prompt in (4, 12)] == [6, 0]
    assert [defaults.max_tokens(prompt, 16) for prompt in (4, 25, 30)] == [16, 5, 16]
    defaults, _ = read(min_length=10, max_length=30, min_new_tokens=0, max_new_tokens=50)
    assert (defaults.min_tokens(4), defaults.max_tokens(25, 16)) == (0, 50)


def test_one_stop_string_needs_no_list(read):
    assert read(stop_strings="END")[0] == read(stop_strings=["END"])[0]
    assert read(stop_strings="END")[0].stop_strings == ("END",)


def test_config_json_is_used_only_without_generation_config_json(tmp_path, read):
    edit_json(tmp_path / "config.json", suppress_tokens=[7], top_p=0.5, max_length=20, top_k=50)
    expected = SamplingDefaults(top_p=0.5), TokenRules(banned=((7,),))
    assert read_generation_config(tmp_path, 100, frozenset()) == expected
    assert read() == (SamplingDefaults(), None)
