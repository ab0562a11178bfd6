// From a matrix to the type that knows its format.
#pragma once

#include "matrix.h"
#include "winograd.h"

// The numbers are the positions in FORMATS of packing.py.
template <class Body>
void with_format(const Matrix& matrix, Body body) {
    if (matrix.format == 0) body(Float32{});
    if (matrix.format == 1) body(Float16{});
    if (matrix.format == 2) body(BFloat16{});
    if (matrix.format == 3) body(PairedBFloat16{});
    if (matrix.format == 4) body(Int8{});
    if (matrix.format == 5) body(WinogradBFloat16{});
}
