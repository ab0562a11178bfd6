// Exponentials. Results under 1e-30 become 0, which keeps slow subnormals out of later sums.
#pragma once

#include "simd.h"

constexpr float log2_of_e = 1.44269504f;
constexpr float exponent_rounder = 0x1.8p23f + 127;  // adding it leaves a float's exponent in the low bits

// 2^(n + fraction), where `rounded` is n plus the rounder. The series is within 1e-7 up to a half.
INLINE Floats from_parts(Floats rounded, Floats fraction) {
    constexpr float minimax[] = {0.009671516f, 0.055507336f, 0.24022242f, 0.693147f, 1};
    Floats series = splat(0.0013264735f);
    UNROLLED for (float term : minimax) series = multiply_add(series, fraction, splat(term));
    return series * (Floats)((Words)rounded << 23);
}

// For x up to 127.
INLINE Floats two_to_the(Floats x) {
    Floats rounded = x + exponent_rounder;
    return x < -69 * log2_of_e ? Floats{} : from_parts(rounded, x - (rounded - exponent_rounder));
}

INLINE Floats exponential(Floats x) {
    x = 88.0f < x ? splat(88.0f) : x;
    Floats rounded = multiply_add(x, splat(log2_of_e), splat(exponent_rounder));
    Floats n = rounded - exponent_rounder;
    Floats rest = multiply_add(n, splat(-0.693359375f), x);  // ln 2 in two parts, the first one exact
    rest = multiply_add(n, splat(2.12194440e-4f), rest);
    return x < -69.0f ? Floats{} : from_parts(rounded, rest * log2_of_e);
}
