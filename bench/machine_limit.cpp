// Bare loops on one thread, for machine_limit.py.
#include "pairs.h"

extern "C" {

float read_all(const float* memory, Index count) {
    Floats sums[4] = {};
    for (Index at = 0; at < count / 4; at += lanes)
        UNROLLED for (int stream = 0; stream < 4; stream++) sums[stream] += load(memory + stream * (count / 4) + at);
    return sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Each returns the number of multiply-adds that it did.
Index multiply_floats(Index turns) {
    Floats sums[12] = {}, x = splat(turns);
    for (Index turn = 0; turn < turns; turn++)
        UNROLLED for (auto& sum : sums) {
            sum = multiply_add(x, x, sum);
            asm volatile("" : "+x"(sum));
        }
    return turns * 12 * lanes;
}

Index multiply_shorts(Index turns) {
    Ints sums[12] = {};
    Words x = {};
    for (Index turn = 0; turn < turns; turn++)
        UNROLLED for (auto& sum : sums) {
            asm volatile("" : "+x"(x), "+x"(sum));
            sum = add_products(sum, x, (Shorts)x);
        }
    return turns * 12 * lanes * 2;
}
}
