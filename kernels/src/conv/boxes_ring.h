// What the two kernels of the boxes solvers share: the roles of a block's waves, and rings of buffers between them.
//
// A block has two groups of four waves that multiply, and a third whose waves each have one thread that loads.
#include "platform/bulk.h"

using hf::bulk::Barrier;
using hf::bulk::Corner;
using hf::bulk::row_bytes;

constexpr int multiplying_groups = 2, threads = (multiplying_groups + 1) * hf::bulk::group_threads;
constexpr int slab = 64;  // the channels of one row in LDS, and the lines of one product

// As a value that the compiler knows to be the same in all of a wave's lanes.
HF_DEVICE int own_wave() { return hf::shuffle(hf::wave(), 0); }

// Buffers that a loader fills in turn. Both sides count the fillings, and name a buffer by that number.
template <int Buffers>
struct Ring {
    Barrier filled[Buffers], freed[Buffers];

    HF_DEVICE void start(int reading_waves, int loaders = 1) {
        for (int i = threadIdx.x; i < Buffers; i += threads) filled[i].start(loaders), freed[i].start(reading_waves);
    }

    // Waits until the buffer is free. Its loads then count their bytes on the barrier that this returns.
    HF_DEVICE Barrier& fill(unsigned number, int bytes) {
        freed[number % Buffers].wait(number / Buffers % 2 ^ 1);
        filled[number % Buffers].arrive_expecting(bytes);
        return filled[number % Buffers];
    }

    HF_DEVICE void wait(unsigned number) { filled[number % Buffers].wait(number / Buffers % 2); }

    HF_DEVICE void free(unsigned number) {
        if (hf::lane() == 0) freed[number % Buffers].arrive();
    }
};

// A group's sums: SLABS sets of 64 lines by PRODUCT_COLUMNS.
struct GroupSums {
    float at[SLABS][PRODUCT_COLUMNS / 2];

    HF_DEVICE GroupSums() {
        for_each([](float& sum) { sum = 0; });
        for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    // Once this returns, all products have read their operands and the sums may be read.
    HF_DEVICE void settle() {
        hf::matrix::wait_group_batches<0>();
        for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    HF_DEVICE hf::Vec<float, 4> four(int set, int eighth) const {
        return {{at[set][4 * eighth], at[set][4 * eighth + 1], at[set][4 * eighth + 2], at[set][4 * eighth + 3]}};
    }

    template <class Action>
    HF_DEVICE void for_each(Action action) {
        HF_UNROLL for (int set = 0; set < SLABS; ++set)
            HF_UNROLL for (int i = 0; i < PRODUCT_COLUMNS / 2; ++i) action(at[set][i]);
    }
};
