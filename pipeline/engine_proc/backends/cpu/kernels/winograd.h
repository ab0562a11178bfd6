// bfloat16 weights and fp32 arithmetic, with a quarter fewer multiplications, for a CPU whose adders
// would be idle. Of every four input features the first two use Winograd's identity,
//
//     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1,
//
// whose last terms are summed once for each row and once for each output feature. The additions
// would round away the smaller side, so both sides are scaled to a root mean square near 1. That is
// done by powers of two, which is exact. In every other run of 16 features, x1 and w1 are both
// negated, or else inputs of one sign would make x0 x1 add up to far more than the result.
#pragma once

#include <cmath>

#include "matrix.h"

// A panel is each output feature's scale, then each one's sum of w0 w1, and then BFloat16's layout,
// padded to whole groups. A narrowed row is likewise, with its two numbers in a vector's room.
struct WinogradBFloat16 {
    static constexpr Index group = 4, run = 16, bytes = BFloat16::bytes, header_bytes = 2 * panel_width * 4;
    static constexpr bool narrows_inputs = true;

    static Index panel_bytes(Index depth) { return header_bytes + round_up(depth, group) * bytes; }

    static constexpr float sign(Index k) { return k / run % 2 && k % group == 1 ? -1 : 1; }

    static float weight(const char* panel, Index k, Index feature) {
        return sign(k) * load<float>(panel + feature * 4) * BFloat16::weight(panel + header_bytes, k, feature);
    }

    // A NaN or an infinity reaches the scale.
    static void narrow(const float* x, Index depth, float* out) {
        Floats squares{}, products{};
        for (Index k = 0; k < depth; k += lanes) {
            Floats some = load_before(x + k, depth - k);
            squares = multiply_add(some, some, squares);
        }
        float size = std::max(std::sqrt(sum_of_lanes(squares) / depth), 0x1p-40f);
        uint32_t power_of_two = load<uint32_t>(&size) & 0x7f800000;
        out[0] = load<float>(&power_of_two);
        Floats factors[2];
        UNROLLED for (int v = 0; v < 2; v++) {
            UNROLLED for (int lane = 0; lane < lanes; lane++) factors[v][lane] = sign(v * run + lane);
            factors[v] *= 1 / out[0];
        }
        for (Index k = 0; k < depth; k += lanes) {
            Floats scaled = load_before(x + k, depth - k) * factors[k / run % 2];
            store(out + lanes + k, scaled);
            products = multiply_add(scaled, swap_lanes<1>(scaled), products);
        }
        out[1] = 0;
        for (Index lane = 0; lane < lanes; lane += group) out[1] += products[lane];
    }

    template <int Height, int Panels>
    static INLINE void multiply(Operands o, Floats (&sums)[Height][Panels][2]) {
        const char* header = o.weights;
        UNROLLED for (Index line = 0; line < header_bytes / bytes; line++, o.weights += bytes, o.ahead += o.pace)
            UNROLLED for (int p = 0; p < Panels; p++) __builtin_prefetch(o.ahead + p * o.apart);
        for (Index first = 0; first < o.depth; first += group, o.weights += group * bytes, o.ahead += group * o.pace) {
            UNROLLED for (int p = 0; p < Panels; p++) {
                Floats w[group][2];
                UNROLLED for (int k = 0; k < group; k++) BFloat16::widen(o.weights + p * o.apart + k * bytes, w[k]);
                const float* row = o.inputs + lanes + first;
                UNROLLED for (int r = 0; r < Height; r++, row += o.stride) {
                    UNROLLED for (int k = 0; k < group; k++)  // among the rows, since a burst would stall
                        if (k * Height / group == r) __builtin_prefetch(o.ahead + k * o.pace + p * o.apart);
                    asm volatile("" : "+r"(row));  // or the compiler keeps an address for each of the four inputs
                    UNROLLED for (int v = 0; v < 2; v++) {
                        Floats& sum = sums[r][p][v];
                        sum = multiply_add(add_scalar(w[1][v], row[0]), add_scalar(w[0][v], row[1]), sum);
                        sum = multiply_add_scalar(w[2][v], row[2], sum);
                        sum = multiply_add_scalar(w[3][v], row[3], sum);
                    }
                }
            }
        }
        EACH_SUM {
            const char* own = header + p * o.apart + v * sizeof(Floats);
            const float* row = o.inputs + r * o.stride;
            sums[r][p][v] = (sums[r][p][v] - (load(own + header_bytes / 2) + row[1])) * (load(own) * row[0]);
        }
    }
};
