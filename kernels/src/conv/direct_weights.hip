// The weight gradient for few channels per group, in any packed layout.
//
// A block keeps to one range of channels, and takes every SPLITS-th box of x and dy. Each thread sums one part of one
// slot's weights over its tiles, in registers. The threads' sums are then added in a fixed order, so the result is
// deterministic. With several splits it goes to a float array per split, which another launch adds up.
#include "tile/split_k.h"
#include "direct_products.h"

using Sums = hf::Either<SPLITS == 1, T, float>;

// A buffer holds a box of x, and then its box of dy.
HF_DEVICE Staged<Target> staged_dy(const Point& block, T* buffer) { return {buffer + SOURCE_SIZE, tile_start(block)}; }

HF_KERNEL_FITTING(conv_direct_weights, THREADS, RESIDENT_BLOCKS,
                  const T* __restrict__ x, const T* __restrict__ dy, Sums* __restrict__ dw) {
    constexpr Spread spread = block_spread();
    constexpr int channel_blocks = grid_spread().count[C], tiles = spread.total(), slots = spread.count[C];
    const Point mine = spread.locate(threadIdx.x % tiles);
    const int part = threadIdx.x / tiles;

    float sums[HELD] = {};
    const auto fetch = [&](const Point& block, T* buffer, bool) HF_INLINE {
        staged_source(block, buffer).fetch(x, [&] { staged_dy(block, buffer).fetch(dy, [] {}); });
    };
    for_each_box(fetch, [&](const Point& block, T* buffer) HF_INLINE {
        Point start = tile_start(block, mine);
        HF_NO_UNROLL for (int step = 0; step < WALK && part < PARTS && in_target(start); ++step, start.at[H] += Rows::tile) {
            constexpr int row_pitch = Target::box().pitch[H];
            const T* corner = staged_dy(block, buffer).at(start);
            Tile tile;
            HF_UNROLL for (int y = 0; y < Rows::tile; ++y)
                read_row<Target, TileColumns>(tile[y], corner + y * row_pitch, start.at[W], TileRows::mask(start.at[H], y));
            add_products<true>(staged_source(block, buffer), start, part, tile, sums);
        }
    });
    __syncthreads();

    // One row of LDS per place in the box. Odd pitches keep neighbouring threads in different banks.
    constexpr int places = tiles / slots, cells = slots * PARTS;
    constexpr int cell_pitch = HELD | 1, place_pitch = cells * cell_pitch | 1;
    float* table = hf::lds<float>();
    if (part < PARTS) {
        int place = 0;
        HF_UNROLL for (int axis = 0; axis < AXES; ++axis)
            if (axis != C) place = place * spread.count[axis] + mine.at[axis];
        float* cell = table + place * place_pitch + (mine.at[C] * PARTS + part) * cell_pitch;
        HF_UNROLL for (int i = 0; i < HELD; ++i) cell[i] = sums[i];
    }
    __syncthreads();
    for (unsigned item = threadIdx.x; item < cells * HELD; item += THREADS) {
        const unsigned cell = item / HELD, slot = blockIdx.x % channel_blocks * slots + cell / PARTS;
        if (slot >= SLOTS) break;
        const float* column = table + cell * cell_pitch + item % HELD;
        float sum = 0;
        for (int place = 0; place < places; ++place) sum += column[place * place_pitch];
        dw[Index(blockIdx.x / channel_blocks) * WEIGHTS + weight_offset(slot, cell % PARTS, item % HELD)] = hf::convert<Sums>(sum);
    }
}

HF_KERNEL(conv_direct_sum, SUM_THREADS, const float* __restrict__ sums, T* __restrict__ dw) {
    const SplitSum<SUM_THREADS, 1, 8> sum(blockIdx.x, SUM_THREADS / SUM_COLUMNS);
    sum.run(sums + hf::min(sum.item, WEIGHTS - 1), WEIGHTS, SPLITS, sum.item < WEIGHTS,
            [&](auto total) { dw[sum.item] = hf::convert<T>(total[0]); });
}
