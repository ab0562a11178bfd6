"""The ctypes structures are laid out as the C++ ones are."""

import ctypes
import subprocess

from pipeline.engine_proc.backends.cpu import build, library


def test_every_field_has_the_same_offset_in_ctypes_and_cpp():
    lines = ['#include "library.cpp"']
    for name, structure in vars(library).items():
        if isinstance(structure, type) and ctypes.Structure in structure.__bases__:
            lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});")
            for field, _ in structure._fields_:
                offset = getattr(structure, field).offset
                lines.append(f"static_assert(__builtin_offsetof({name}, {field}) == {offset});")
    assert len(lines) > 40
    flags = ["-std=c++17", "-DLANES=4", "-DBLOCK_SIZE=16", "-DINT8_GROUP=128", "-fsyntax-only"]
    command = ["c++", *flags, "-I", build.SOURCES, "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
