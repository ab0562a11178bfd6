import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import machine
from pipeline.config import Config, ModelEntry, Settings
from pipeline.errors import ModelDoesNotFitError
from pipeline.platforms.cpu import divide_cores
from pipeline.platforms.registry import create_allocators


def nodes_of(*sizes):
    """Each core has two hardware threads, a thousand apart."""
    return [
        [frozenset({100 * n + c, 1000 + 100 * n + c}) for c in range(s)]
        for n, s in enumerate(sizes)
    ]


def model(device, replicas=1, ranks=None):
    flags = {"device": device, "data_parallel_size": replicas, "tensor_parallel_size": ranks}
    return Settings(model_dir="m", served_model_name=("m",), **flags)


@pytest.fixture
def place(monkeypatch):
    def run(*models, nodes=(8, 8), quota=999, **variables):
        for name in ("OMP_NUM_THREADS", "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"):
            monkeypatch.setenv(name, variables.get(name, ""))
        monkeypatch.setattr(machine, "numa_nodes", lambda: nodes_of(*nodes))
        monkeypatch.setattr(machine, "usable_cores", lambda: min(quota, sum(nodes)))
        allocators = create_allocators(Config(models[0], tuple(map(ModelEntry, models))))
        taken = {device: [] for device in allocators}
        for each in models:
            taken[each.device] += allocators[each.device].allocate(each, taken[each.device], [])
        devices = dict.fromkeys(each.device for each in models)
        return allocators[models[0].device], [x for device in devices for x in taken[device]]

    return run


def variable(placements, name):
    return [placement.environment.get(name) for placement in placements]


@given(st.lists(st.integers(1, 24), min_size=1, max_size=4), st.data())
def test_slices_cover_the_cores_once_and_none_has_part_of_two_nodes(sizes, data):
    nodes, count = nodes_of(*sizes), data.draw(st.integers(1, sum(sizes)))
    slices = [set(each) for each in divide_cores(nodes, count)]
    assert len(slices) == count
    assert all(slices)
    assert sum(map(len, slices)) == len(set().union(*slices)) == sum(sizes)
    for each in slices:
        touched = [set(node) for node in nodes if each.intersection(node)]
        assert len(touched) == 1 or each == set().union(*touched)


def test_one_replica_is_not_pinned(place, caplog):
    _, [placement] = place(model("cpu"))
    assert (placement.cpus, placement.environment, caplog.text) == (
        set(),
        {"OMP_NUM_THREADS": "15"},
        "",
    )


def test_models_divide_the_cpu_by_node(place, caplog):
    _, placements = place(model("cpu", 3), model("cpu", 1, ranks=2), model("fake", 99))
    assert [min(placement.cpus) for placement in placements[:4]] == [0, 4, 100, 104]
    assert placements[0].cpus == {0, 1, 2, 3, 1000, 1001, 1002, 1003}
    assert variable(placements[:5], "OMP_NUM_THREADS") == ["4", "4", "4", "2", None]
    assert not caplog.text


def test_a_quota_or_a_variable_sets_the_threads(place):
    assert variable(place(model("cpu", 2), quota=4)[1], "OMP_NUM_THREADS") == ["2", "2"]
    assert variable(place(model("cpu", 2), OMP_NUM_THREADS="3")[1], "OMP_NUM_THREADS") == ["3", "3"]


def test_too_few_cores_are_shared_with_a_warning(place, caplog):
    _, placements = place(model("cpu", 3), nodes=[2])
    assert not any(placement.cpus for placement in placements)
    assert variable(placements, "OMP_NUM_THREADS") == ["1"] * 3
    assert "3 replicas share 2" in caplog.text


def test_a_reload_takes_over_its_cpu_cores_and_a_new_model_shares(place, caplog):
    allocator, placements = place(model("cpu"), model("cpu"))
    assert allocator.allocate(model("cpu"), placements[:1], placements[1:]) == placements[1:]
    assert not caplog.text
    allocator.allocate(model("cpu"), placements, [])
    assert "3 replicas share 16" in caplog.text


def test_neuron_cores_are_exclusive_and_aligned(place):
    name = "NEURON_RT_VISIBLE_CORES"
    allocator, placements = place(model("neuron", 3, 8), NEURON_RT_NUM_CORES="24")
    assert variable(placements, name) == ["0-7", "8-15", "16-23"]
    with pytest.raises(ModelDoesNotFitError, match=r"3 x 8 .* of the 24 visible, 0 are free"):
        allocator.allocate(model("neuron", 3, 8), [], placements)
    models = model("neuron"), model("neuron", 1, 8), model("neuron", 1, 2)
    assert variable(place(*models, **{name: "4-15"})[1], name) == ["4", "8-15", "6-7"]
    with pytest.raises(ModelDoesNotFitError, match=r"2 are free: \[1, 3\]"):
        place(model("neuron", 1, 2), **{name: "1,3"})


def test_gpus_are_exclusive(place, four_gpus, monkeypatch):
    _, placements = place(model("cuda", 1, 2), model("cuda", 2))
    assert variable(placements, "CUDA_VISIBLE_DEVICES") == ["GPU-a0,GPU-a1", "GPU-a2", "GPU-a3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-a1")
    assert variable(place(model("cuda", 2))[1], "CUDA_VISIBLE_DEVICES") == ["GPU-a3", "GPU-a1"]
    with pytest.raises(
        ModelDoesNotFitError, match="1 x 2 GPUs are needed, and of the 2 visible, 1 are"
    ):
        place(model("cuda"), model("cuda", 1, 2))


def test_one_neuron_replica_lets_the_runtime_find_free_cores(place):
    _, [placement] = place(model("neuron", 1, 2), NEURON_RT_NUM_CORES="4")
    assert placement.environment == {"NEURON_RT_NUM_CORES": "2"}


def test_placing_a_model_runs_no_nvidia_smi(place, four_gpus, monkeypatch):
    allocator, placements = place(model("cuda"))
    monkeypatch.setenv("PATH", "")
    [placement] = allocator.allocate(model("cuda"), placements, [])
    assert placement.environment == {"CUDA_VISIBLE_DEVICES": "GPU-a1"}
