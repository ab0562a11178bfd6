// Activation functions.
#pragma once

#include "exponential.h"

// The numbers are the positions in ACTIVATIONS of library.py.
enum class Activation : Index { none, silu, gelu };

// Both are x * sigmoid(something): the tanh form of GELU, since (1 + tanh u) / 2 = sigmoid(2u).
INLINE Floats activate(Floats x, Activation kind) {
    Floats argument = kind == Activation::gelu ? 1.5957691216f * (x + 0.044715f * x * x * x) : x;
    return x / (1.0f + exponential(-argument));
}

INLINE Floats hyperbolic_tangent(Floats x) { return 1.0f - 2.0f / (1.0f + exponential(x + x)); }
