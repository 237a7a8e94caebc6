// The weight gradient for few channels per group, in any packed layout.
//
// A block keeps to one range of channels, and takes every SPLITS-th box of x and dy. Each thread sums one part of one
// slot's weights over its tiles, in registers. The threads' sums are then added in a fixed order, so the result is
// deterministic. With several splits it goes to a float array per split, which another launch adds up.
#include "tile/split_k.h"
#include "direct_products.h"

using Sums = hf::Either<SPLITS == 1, T, float>;

// One box of x with its box of dy, in one of the STAGES areas of LDS.
struct Boxes {
    Point block;
    Staged<Source> x;
    Staged<Target> dy;

    HF_DEVICE Boxes(const Point& where, T* lds)
        : block(where), x(lds + SOURCE_AT, window_start(tile_start(where, {}))),
          dy(lds + TARGET_AT, tile_start(where, {})) {}
};

HF_DEVICE Boxes boxes_at(unsigned turn) {
    constexpr int channel_blocks = grid_spread().count[C];
    constexpr Spread boxes = grid_spread().with(C, 1);
    Point block = boxes.locate(blockIdx.x / channel_blocks + turn * SPLITS);
    block.at[C] = blockIdx.x % channel_blocks;
    return Boxes(block, hf::lds<T>() + turn % STAGES * STAGE_PITCH);
}

HF_DEVICE void add_tile(float (&sums)[HELD], const Boxes& boxes, const Point& start, Part part) {
    using Across = Plain<Columns::targets, Columns::tile>;
    constexpr int row_pitch = Target::box().pitch[H];
    const T* corner = boxes.dy.at(start);
    Tile tile;
    HF_UNROLL for (int y = 0; y < Rows::tile; ++y) {
        const hf::u32 mask = Plain<Rows::targets, Rows::tile>::mask(start.at[H], y);
        read_row<Target, Across>(tile[y], corner + y * row_pitch, start.at[W], mask);
    }
    add_products<true>(boxes.x, start, part, tile, sums);
}

HF_KERNEL_FITTING(conv_direct_weights, THREADS, RESIDENT_BLOCKS,
                  const T* __restrict__ x, const T* __restrict__ dy, Sums* __restrict__ dw) {
    constexpr Spread spread = block_spread();
    constexpr int channel_blocks = grid_spread().count[C], all_boxes = grid_spread().with(C, 1).total();
    constexpr int tiles = spread.total(), slots = spread.count[C];
    const int split = blockIdx.x / channel_blocks, turns = hf::ceil_div(all_boxes - split, SPLITS);
    const Point mine = spread.locate(threadIdx.x % tiles);
    const int part = threadIdx.x / tiles;

    float sums[HELD] = {};
    HF_NO_UNROLL for (int turn = 1 - STAGES; turn < turns; ++turn) {
        if (turn + STAGES - 1 < turns) {
            const Boxes next = boxes_at(turn + STAGES - 1);
            next.x.fetch(x, [&] { next.dy.fetch(dy, [] {}); });
        }
        hf::commit_copies();
        if (turn < 0) continue;
        hf::wait_copies<STAGES - 1>();
        __syncthreads();
        const Boxes boxes = boxes_at(turn);
        Point start = tile_start(boxes.block, mine);
        HF_NO_UNROLL for (int step = 0; step < WALK && part < PARTS && in_target(start); ++step) {
            add_tile(sums, boxes, start, part);
            start.at[H] += Rows::tile;
        }
        __syncthreads();
    }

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
        dw[Index(split) * WEIGHTS + weight_offset(slot, cell % PARTS, item % HELD)] = hf::convert<Sums>(sum);
    }
}

HF_KERNEL(conv_direct_sum, SUM_THREADS, const float* __restrict__ sums, T* __restrict__ dw) {
    const SplitSum<SUM_THREADS, 1, 8> sum(blockIdx.x, SUM_THREADS / SUM_COLUMNS);
    sum.run(sums + hf::min(sum.item, WEIGHTS - 1), WEIGHTS, SPLITS, sum.item < WEIGHTS,
            [&](auto total) { dw[sum.item] = hf::convert<T>(total[0]); });
}
