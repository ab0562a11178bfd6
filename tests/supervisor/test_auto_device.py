"""What `--device auto` chooses on a host with GPUs."""

import pytest
import torch

from pipeline.config import Config, ModelEntry, Settings
from pipeline.platforms import cuda
from pipeline.supervisor.models import resolve


def devices(*models):
    entries = tuple(ModelEntry(Settings(model_dir=f"m{n}", **x)) for n, x in enumerate(models))
    return [
        each.settings.device for each in resolve.resolve_models(Config(Settings(), entries)).models
    ]


@pytest.mark.parametrize(
    ("models", "chosen"),
    [
        ([{}], ["cuda"]),
        ([{"tensor_parallel_size": 2, "data_parallel_size": 2}], ["cuda"]),
        ([{"data_parallel_size": 5}], ["cpu"]),
        ([{"static_shapes": True}], ["cpu"]),
        ([{}, {}, {"device": "cpu", "data_parallel_size": 4}], ["cuda", "cuda", "cpu"]),
        ([{}, {"device": "cuda", "data_parallel_size": 4}], ["cpu", "cuda"]),
    ],
)
def test_auto_takes_the_gpus_if_there_are_enough(four_gpus, monkeypatch, models, chosen):
    monkeypatch.setattr(cuda, "why_unusable", lambda: None)
    assert devices(*models) == chosen


def test_with_no_gpu_visible_auto_starts_no_check(four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delattr(cuda, "why_unusable")
    assert devices({}) == ["cpu"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_auto_logs_why_it_leaves_a_gpu_unused(four_gpus, caplog):
    assert devices({}) == ["cpu"]
    assert "cannot use a GPU" in caplog.text
