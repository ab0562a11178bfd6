// Bare loops on one thread, for machine_limit.py.
#include "pairs.h"

// Runs `step` on enough independent accumulators to hide its latency. Returns the number of calls.
template <class Sum, class Step>
Index repeat(Index iterations, Step step) {
    Sum sums[LANES == 16 ? 16 : 12] = {};
    Words x = {};
    for (Index i = 0; i < iterations; i++)
        UNROLLED for (auto& sum : sums) {
            asm volatile("" : "+v"(x), "+v"(sum));
            sum = step(sum, x);
        }
    return iterations * (sizeof sums / sizeof *sums);
}

extern "C" {

float read_all(const float* memory, Index count) {
    Floats sums[4] = {};
    for (Index at = 0; at < count / 4; at += lanes)
        UNROLLED for (int stream = 0; stream < 4; stream++) sums[stream] += load(memory + stream * (count / 4) + at);
    return sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Each returns the number of multiply-adds that it did.
Index multiply_floats(Index iterations) {
    return lanes * repeat<Floats>(iterations, [](Floats sum, Words x) { return multiply_add((Floats)x, (Floats)x, sum); });
}

Index multiply_bfloat16(Index iterations) {
    return 2 * lanes * repeat<Floats>(iterations, [](Floats sum, Words x) { return add_products(sum, x, x); });
}

Index multiply_shorts(Index iterations) {
    return 2 * lanes * repeat<Ints>(iterations, [](Ints sum, Words x) { return add_products(sum, x, (Shorts)x); });
}
}
