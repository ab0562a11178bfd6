"""The compiled kernels, through ctypes. The structures mirror those in kernels/."""

import ctypes
import os
import shutil
from ctypes import c_double, c_float, c_int64, c_void_p
from pathlib import Path

from pipeline.engine_proc.backends.cpu.build import Variant, build

STEP_ARRAYS = ("token_ids", "positions", "output_rows", "slots", "row_starts", "table_rows")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class StepArgs(ctypes.Structure):
    _fields_ = (
        _fields(c_int64, "tokens sequences outputs")
        + _fields(c_void_p, " ".join([*STEP_ARRAYS, "block_tables"]))
        + _fields(c_int64, "table_height table_width")
    )


class Rows(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "width stride per_output")


class Matrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int64, "panel_count depth format gate")


class Cache(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(
        c_int64, "heads head_size padded_size block_stride packing group window"
    )


class Bank(ctypes.Structure):
    _fields_ = _fields(c_void_p, "scales") + _fields(c_int64, "first count active normalize")


class SampleInput(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "logits")
        + _fields(c_int64, "count top_k")
        + _fields(c_double, "temperature top_p min_p uniform")
    )


ACTIVATIONS = (None, "silu", "gelu")

# Each takes the program first.
SIGNATURES: dict[str, list[type]] = {
    "program_delete": [],
    "program_size": [],
    "program_run": [ctypes.POINTER(StepArgs), c_int64, c_int64],
    "program_sample": [ctypes.POINTER(SampleInput), c_int64, ctypes.POINTER(c_int64)],
    "append_best_tokens": [Rows, c_void_p],
    "append_embed": [Matrix, c_int64, Rows],
    "append_linear": [Rows, Matrix, Rows, Rows],
    "append_norm": [Rows, c_void_p, c_float, Rows],
    "append_add_norm": [Rows, Rows, c_void_p, c_float, Rows, Rows],
    "append_norm_heads": [Rows, c_void_p, c_int64, c_int64, c_float, Rows],
    "append_rope": [Rows, c_void_p, c_int64, Rows],
    "append_rope_and_store": [Rows, c_void_p, Cache, Rows],
    "append_attention": [Rows, Cache, c_float, Rows],
    "append_first_touch": [ctypes.POINTER(Cache), c_int64],
    "append_experts": [Rows, Rows, Bank, Matrix, Matrix, Rows, Rows, Rows, Rows, Rows],
    "append_add": [Rows, Rows, Rows],
    "append_scale": [Rows, c_float, Rows],
    "append_gate": [Rows, Rows, c_int64, Rows],
    "append_soft_cap": [Rows, c_float, Rows],
    "append_output_rows": [Rows, Rows],
}


class LoadError(Exception):
    """The system does not let this process load a library that it has just compiled."""


def load_library(variant: Variant) -> ctypes.CDLL:
    """Returns the variant's kernels, compiled now if need be. Raises BuildError or LoadError."""
    try:
        try:
            library = _open(build(variant))
        except OSError:  # the cached file is damaged
            library = _open(build(variant, rebuild=True))
    except OSError as error:
        raise LoadError(str(error)) from None
    for name, arguments in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [c_void_p, *arguments], None
    library.program_new.argtypes, library.program_new.restype = [c_int64], c_void_p
    library.program_size.restype = c_int64
    return library


def _open(path: Path) -> ctypes.CDLL:
    """On a noexec mount, such as systemd's CacheDirectory, it loads a copy in memory."""
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        # The loader knows a library by its path, so the descriptor is never closed and reused.
        copy = Path(f"/proc/self/fd/{os.memfd_create(path.name)}")
        path = shutil.copyfile(path, copy)
    return ctypes.CDLL(str(path))
