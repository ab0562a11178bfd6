import re
import tomllib

import pytest

from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.platforms import neuron
from pipeline.platforms.registry import resolve_device
from tests.support.server import ROOT


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "dev").mkdir()
    for chip in range(6):
        (tmp_path / f"dev/neuron{chip}").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "cores"),
    [({}, 12), ({"NUM_CORES": "4"}, 4), ({"VISIBLE_CORES": "2-5,8", "NUM_CORES": "1"}, 5)],
)
def test_visible_cores(root, monkeypatch, variables, cores):
    for name, value in variables.items():
        monkeypatch.setenv(f"NEURON_RT_{name}", value)
    assert len(neuron.visible_cores(root)) == cores


def test_a_malformed_core_list_is_named(root, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "all")
    with pytest.raises(StartupError, match="NEURON_RT_VISIBLE_CORES"):
        neuron.visible_cores(root)


@pytest.mark.parametrize(
    ("product", "found"), [("inf2.xlarge", "inf2.xlarge"), ("c7i.large", None)]
)
def test_the_instance_type_comes_from_the_firmware(root, product, found):
    (root / "sys/class/dmi/id").mkdir(parents=True)
    (root / "sys/class/dmi/id/product_name").write_text(product + "\n")
    assert neuron.this_instance_type(root) == found


@pytest.mark.parametrize(("chips", "device"), [(0, "cpu"), (1, "neuron")])
def test_auto_takes_a_chip_if_there_is_one(monkeypatch, chips, device):
    monkeypatch.setattr(neuron, "chips", lambda: chips)
    assert resolve_device(Settings(model_dir="m")).device == device


def test_the_extra_pins_the_versions_that_doctor_expects():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    pins = dict(re.findall(r"([\w-]+)==([\d.]*\d)", " ".join(extras["neuron"] + extras["xla"])))
    assert pins == neuron.SDK_VERSIONS
