"""One rank's slices of a single or sharded safetensors checkpoint, read one at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.checkpoint.files import weight_files
from pipeline.checkpoint.tensors import bare_name
from pipeline.errors import StartupError

FLOAT_TYPES = ("F32", "F16", "BF16")


class Weights:
    def __init__(
        self, folder: str | Path, dtype: str = "auto", rank: int = 0, ranks: int = 1
    ) -> None:
        self._folder = Path(folder)
        self._dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
        self._rank, self._ranks = rank, ranks
        self._files = self._open()
        self._stored_names = self._by_bare_name()
        # Old checkpoints store these, which follow from the config.
        self._unused = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return bare_name(name) in self._stored_names

    def element_size(self) -> int:
        """Bytes for each matrix element, once loaded."""
        if self._dtype:
            return self._dtype.itemsize
        stored = [file.get_slice(name) for name, file in self._files.items()]
        return (
            4 if any(each.get_dtype() == "F32" and each.get_shape()[1:] for each in stored) else 2
        )

    def part(self, count: int, unit: int = 1) -> range:
        """This rank's share of `count` things that are `unit` wide. It may run past the end."""
        each = -(-count // self._ranks) * unit
        return range(self._rank * each, (self._rank + 1) * each)

    def kv_part(self, heads: int, size: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold copies of the same one."""
        if heads >= self._ranks:
            return self.part(heads, size)
        head = self._rank * heads // self._ranks
        return range(head * size, (head + 1) * size)

    def matrix(
        self, name: str, shape: list[int], rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        """In the type that --dtype asks for. It may be a view of the file."""
        stored = _slice(_slice(self._take(name, shape), 0, rows), 1, columns)
        return stored.to(self._dtype or stored.dtype)

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        return _slice(self._take(name, [size]), 0, part).to(torch.float32, copy=True)

    def row_parallel_bias(self, name: str, size: int) -> Tensor:
        """A bias that comes before a sum over the ranks, so all but one of them hold zeros."""
        return self.vector(name, size) * (self._rank == 0)

    def skip(self, *prefixes: str) -> None:
        bare = tuple(map(bare_name, prefixes))
        self._unused = {name for name in self._unused if not bare_name(name).startswith(bare)}

    def check_all_used(self, besides: tuple[str, ...]) -> None:
        self.skip(*besides)
        if self._unused:
            raise StartupError(
                f"{self._folder} has {len(self._unused)} weights that config.json does not call "
                f"for, such as {min(self._unused)}"
            )

    def _open(self) -> dict[str, Any]:
        files = {}
        for path in weight_files(self._folder):
            try:
                file: Any = safe_open(path, framework="pt")
            except FileNotFoundError:
                raise StartupError(f"the weights file {path} is missing") from None
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is truncated or unreadable: {error}") from None
            files.update(dict.fromkeys(file.keys(), file))
        return files

    def _by_bare_name(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for name in self._files:
            if (other := names.setdefault(bare_name(name), name)) != name:
                raise StartupError(f"{self._folder} has one weight twice: {other} and {name}")
        return names

    def _take(self, name: str, shape: list[int]) -> Tensor:
        if name not in self:
            raise StartupError(f"the weight {name} is missing from {self._folder}")
        name = self._stored_names[bare_name(name)]
        stored = self._files[name].get_slice(name)
        if stored.get_dtype() not in FLOAT_TYPES:
            raise StartupError(f"the weight {name} is {stored.get_dtype()}, which is not supported")
        if stored.get_shape() != shape:
            raise StartupError(
                f"the weight {name} has the shape {stored.get_shape()}; config.json implies {shape}"
            )
        self._unused.discard(name)
        tensor: Tensor = self._files[name].get_tensor(name)  # mapped, so only slices are read
        return tensor


def _slice(tensor: Tensor, dim: int, part: range | None) -> Tensor:
    """Zeros make up what is past the end, so that every rank has the same shapes."""
    if part is None:
        return tensor
    kept = tensor.movedim(dim, 0)[part.start : part.stop]
    if missing := len(part) - len(kept):
        kept = torch.cat([kept, kept.new_zeros(missing, *kept.shape[1:])])
    return kept.movedim(0, dim)
