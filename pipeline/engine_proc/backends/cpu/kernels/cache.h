// One layer's paged keys and values, in 32-bit words of one float or two bfloat16. For each block
// and head there are the keys, transposed so that a vector spans positions, and then the values,
// each padded to whole vectors. A pair is always two terms of one sum: neighbouring features of a
// key, or one feature of neighbouring values.
#pragma once

#include "operation.h"
#include "pairs.h"

constexpr Index block_size = BLOCK_SIZE;
static_assert(block_size % lanes == 0);

struct Cache {
    float* data;
    Index heads, head_size, padded_size;
    Index block_stride;  // in words
    Index packing;  // numbers in a word
    Index group;    // which of the step's slot lists and block tables is this layer's
    Index window;   // 0 for full attention

    Index keys_to_values() const { return block_size * padded_size >> (packing - 1); }
    float* keys(Index block, Index head) const { return data + block * block_stride + head * 2 * keys_to_values(); }
    float* values(Index block, Index head) const { return keys(block, head) + keys_to_values(); }
    Index slot(const Step& step, Index row) const { return step.slots[group * step.tokens + row]; }

    // `key` is overwritten.
    void put(Index slot, Index head, float* key, const float* value) const {
        Index block = slot / block_size, offset = slot % block_size, size = head_size;
        float *key_out = keys(block, head) + offset, *value_out = values(block, head) + offset / packing * padded_size;
        if (packing == 2) round_to_bfloat16(key, size, key);
        for (Index word = 0, words = size / packing; word < words; word++) std::memcpy(key_out + word * block_size, key + word, 4);
        if (packing == 1) {
            std::copy_n(value, size, value_out);
            return;
        }
        round_to_bfloat16(value, size, key);
        // Half a word at a time, since another thread may be writing the other half.
        for (Index i = 0; i < size; i++) std::memcpy((char*)(value_out + i) + offset % 2 * 2, (char*)key + 2 * i, 2);
    }
};

// The first write to a huge page waits while the system clears it. Inside a layer that would stall
// every thread, once for each layer. Here the threads take different layers, ahead of the step.
class FirstTouch : public Operation {
  public:
    FirstTouch(const Cache* caches, Index count) : caches(caches, caches + count) {}

    Index plan(const Step& step, Index) override {
        bool opens = std::any_of(step.positions, step.positions + step.tokens, [](Index at) { return at % block_size == 0; });
        return opens ? caches.size() : 0;
    }

    void run(const Step& step, Index task) const override {
        const Cache& cache = caches[task];
        for (Index row = 0; row < step.tokens; row++)
            if (Index slot = cache.slot(step, row); slot % block_size == 0)
                cache.keys(slot / block_size + 1, 0)[-1] = 0;  // its end, since a page can begin inside it
    }

  private:
    std::vector<Cache> caches;
};
