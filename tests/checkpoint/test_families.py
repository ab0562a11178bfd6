"""Each family's config class against transformers'. A key that it does not declare is ignored."""

import msgspec
import pytest
import transformers as hf

from pipeline.checkpoint.families import FAMILIES

# Keys that change no text model's logits at inference.
WITHOUT_EFFECT = {
    *hf.PreTrainedConfig().to_dict(),
    *("initializer_range", "pretraining_tp", "use_cache"),
    *("output_router_logits", "router_aux_loss_coef"),
    *("audio_config", "vision_config", "eoa_token_index"),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_that_changes_the_logits_is_declared(model_type):
    declared = FAMILIES[model_type].config.__struct_fields__
    others = hf.CONFIG_MAPPING[model_type]().to_dict().keys() - declared - WITHOUT_EFFECT
    assert [key for key in others if not key.endswith(("_token_id", "_dropout"))] == []


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_defaults_are_transformers(model_type):
    full = hf.CONFIG_MAPPING[model_type]().to_dict()
    empty = {"text_config": {}} if "text_config" in full else {}
    ours, theirs = (msgspec.convert(each, FAMILIES[model_type].config) for each in (empty, full))
    assert ours.architecture() == theirs.architecture()
