"""ModelBuilder V1, with the signatures of neuronx-distributed 0.18."""

import os
import shutil
import subprocess
from pathlib import Path

import mock_device
import torch


class BaseModelInstance:
    def __init__(self, module_cls, input_output_aliases):
        self.module = None
        self._make, self._aliases = module_cls, input_output_aliases

    def load_module(self):
        self.module = self._make()

    def get(self, bucket_rank, **kwargs):
        return self.module, self._aliases


class ModelBuilder:
    def __init__(
        self,
        router,
        tp_degree,
        checkpoint_loader,
        start_rank_id=0,
        pp_degree=1,
        ep_degree=1,
        local_ranks_size=None,
        world_size=None,
        compiler_workdir=None,
        master_proc_env_vars=None,
        debug=False,
        num_cores_per_group=1,
        init_custom_process_group_fn=None,
        logical_nc_config=1,
        weights_to_skip_layout_optimization=frozenset(),
        compiler_flag_hook=None,
    ):
        self._ranks, self._workdir, self._models = tp_degree, compiler_workdir, {}

    def add(
        self,
        key,
        model_instance,
        example_inputs,
        compiler_args=None,
        bucket_config=None,
        priority_model_idx=None,
    ):
        assert all(isinstance(example, tuple) for example in example_inputs)
        self._models[key] = model_instance, example_inputs
        return self

    def trace(self, initialize_model_weights=True, dry_run=False, disable_fail_fast=False):
        assert not initialize_model_weights, (
            "that needs the cores, and puts the weights in the file"
        )
        mock_device.log_event("trace")
        shutil.rmtree(self._workdir, ignore_errors=True)
        Path("log-neuron-cc.txt").touch()  # the compiler litters the current folder
        Path(self._workdir).mkdir()
        Path(self._workdir, "log-neuron-cc.txt").touch()
        if os.environ.get("MOCK_COMPILER_HANGS"):
            subprocess.run(["sleep", "100"], check=True)
        if failure := os.environ.get("MOCK_COMPILER_FAILS"):
            raise RuntimeError(failure)
        graphs, mock_device.world_size = {}, self._ranks
        for instance, examples in self._models.values():
            instance.load_module()
            for bucket, example in enumerate(examples):
                assert _shapes(example) not in graphs, "a later bucket would silently win"
                module, aliases = instance.get(bucket)
                graphs[_shapes(example)] = mock_device.capture(module, example, aliases)
        mock_device.world_size = None
        structures = {(len(graph.outputs), str(graph.aliases)) for graph in graphs.values()}
        assert len(structures) == 1, "outputs and state are taken from the first bucket alone"
        return Executor(NxDModel(graphs, self._ranks))


class Executor:
    def __init__(self, nxd_model):
        self.nxd_model = nxd_model

    def save(self, path, _extra_files=None):
        """torch.jit.save calls this."""
        torch.save(self, path)


class NxDModel:
    def __init__(self, graphs, ranks):
        self._graphs, self._ranks, self._memories = graphs, ranks, None

    def initialize(self, checkpoint, start_rank_tensor):
        mock_device.log_event("initialize")
        assert (start_rank_tensor.dtype, int(start_rank_tensor)) == (torch.int32, 0)
        assert len(checkpoint) == self._ranks
        self._memories = [{} for _ in checkpoint]
        for graph in self._graphs.values():
            for shard, memory in zip(checkpoint, self._memories, strict=True):
                for name, (shape, dtype) in graph.parameters.items():
                    if name in graph.aliases.values():
                        memory[name] = torch.zeros(shape, dtype=dtype)
                        continue
                    if name not in shard:
                        raise RuntimeError(f"missing weight tensor with key {name}")
                    weight = memory[name] = shard[name]
                    assert (weight.shape, weight.dtype) == (shape, dtype), name
                    assert weight.is_contiguous(), name

    def forward_ranked(self, input_collection):
        assert self._memories, "the model is not initialized"
        shapes = _shapes(input_collection[0])
        if shapes not in self._graphs:
            raise ValueError(f"Input shape {shapes} not found in input_shape_map")
        return mock_device.replay(self._graphs[shapes], self._memories, input_collection)


def _shapes(tensors):
    return str([list(tensor.shape) for tensor in tensors])
