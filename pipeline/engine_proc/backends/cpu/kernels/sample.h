// Samples a token from a row of logits, as sampling/sampler.py defines it.
#pragma once

#include "exponential.h"
#include "operation.h"

// Returns the index of the first maximum, or -1 if there is a NaN or the largest is not finite.
inline Index best_token(const float* logits, Index count) {
    constexpr Index run = 16 * lanes;
    float best = -INFINITY;
    Index first = 0, at = 0;
    Words unordered{};
    for (; at + run <= count; at += run) {
        Floats largest[2] = {splat(-INFINITY), splat(-INFINITY)};
        UNROLLED for (Index i = 0; i < run / lanes; i++) {
            Floats values = load(logits + at + i * lanes);
            unordered |= (Words)(values != values);
            largest[i % 2] = larger(values, largest[i % 2]);
        }
        Floats run_max = larger(largest[0], largest[1]);
        if (any_lane((Words)(run_max > best))) best = largest_lane(run_max), first = at;
    }
    for (; at < count; at++) {
        if (std::isnan(logits[at])) return -1;
        if (logits[at] > best) best = logits[at], first = at;
    }
    if (any_lane(unordered) || !std::isfinite(best)) return -1;
    return std::find(logits + first, logits + count, best) - logits;
}

// Tokens by falling weight and then by id. They are counted into buckets by the first bits of their
// weights, and only a bucket in which a search ends is sorted.
class Ranking {
  public:
    struct Place {
        Index token;
        double mass;  // up to and including this token
    };
    double total = 0;

    void fill(const float* logits, Index count, float best, float temperature) {
        weights.resize(round_up(count, lanes));
        Index whole = count / lanes * lanes;
        std::fill(std::copy(logits + whole, logits + count, weights.begin() + whole), weights.end(), -INFINITY);
        float* out = weights.data();
        for (Index at = 0; at < count; at += lanes)
            store(out + at, exponential((load((at < whole ? logits : out) + at) - best) / temperature));
        // A bucket's weights differ only in their low bits, so one integer holds a count and a sum.
        uint64_t histogram[bucket_count] = {};
        for (float& weight : weights) {
            uint32_t bits = load<uint32_t>(&weight);
            histogram[bits >> shift] += (uint64_t(1) << 40) + (bits & ((1 << shift) - 1));
        }
        total = 0;
        for (Index index = bucket_count - 1; index >= 0; index--) {
            uint32_t bits[2] = {uint32_t(index) << shift, uint32_t(index) << shift | 1};
            double base = load<float>(bits), step = load<float>(bits + 1) - base;
            Index members = histogram[index] >> 40, low = histogram[index] & ((uint64_t(1) << 40) - 1);
            buckets[index] = {members * base + low * step, members};
            total += buckets[index].mass;
        }
    }

    // Returns the first place at which `reached(count, mass)` holds, or else the last with any weight.
    template <class Reached>
    Place find(Reached reached) const {
        Index index = bucket_count - 1, count = 0;
        double mass = 0;
        for (; mass + buckets[index].mass < total; index--) {
            if (buckets[index].count && reached(count + buckets[index].count, mass + buckets[index].mass)) break;
            count += buckets[index].count, mass += buckets[index].mass;
        }
        std::vector<std::pair<float, Index>> members;
        for (size_t at = 0; at < weights.size(); at += lanes)
            if (any_lane((Words)(load<Words>(&weights[at]) >> shift == uint32_t(index))))
                for (size_t token = at; token < at + lanes; token++)
                    if (bucket_of(weights[token]) == index) members.emplace_back(-weights[token], token);
        std::sort(members.begin(), members.end());
        for (auto [negated, token] : members)
            if (reached(++count, mass -= negated)) return {token, mass};
        return {members.back().second, mass};
    }

    Index count_from(float least) const {
        return std::count_if(weights.begin(), weights.end(), [=](float weight) { return weight >= least; });
    }

  private:
    static constexpr int shift = 19;  // 16 buckets for each power of two
    static constexpr Index bucket_count = (0x3f800000 >> shift) + 1;  // up to that of 1.0
    struct Bucket {
        double mass;
        Index count;
    };
    std::vector<float> weights;
    Bucket buckets[bucket_count];

    static Index bucket_of(float weight) { return load<uint32_t>(&weight) >> shift; }
};

// library.py mirrors the layout.
struct SampleInput {
    const float* logits;
    Index count, top_k;
    double temperature, top_p, min_p, uniform;
};

inline Index sample(const SampleInput& input) {
    Index best = best_token(input.logits, input.count);
    if (best < 0) return best;
    static thread_local Ranking ranking;
    ranking.fill(input.logits, input.count, input.logits[best], input.temperature);
    double whole = ranking.total;
    if (input.top_k) whole = ranking.find([&](Index rank, double) { return rank >= input.top_k; }).mass;
    double kept = whole;
    if (input.top_p < 1 || input.min_p > 0) {
        Index max_count = input.min_p > 0 ? ranking.count_from(input.min_p) : input.count;
        kept = ranking.find([&](Index rank, double mass) { return rank >= max_count || mass >= input.top_p * whole; }).mass;
    }
    return ranking.find([&](Index, double mass) { return mass > input.uniform * kept; }).token;
}

// Samples each row as a separate task.
class Sampler : public Operation {
  public:
    Sampler(const SampleInput* inputs, Index count, Index* tokens) : inputs(inputs), count(count), tokens(tokens) {}

    Index plan(const Step&, Index) override { return count; }
    void run(const Step&, Index task) const override { tokens[task] = sample(inputs[task]); }

  private:
    const SampleInput* inputs;
    Index count, *tokens;
};
