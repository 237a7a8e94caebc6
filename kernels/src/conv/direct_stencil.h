// What the direct kernels share: a thread's tile of outputs, the window of inputs that it reaches, and their products.
//
// Backward data is a forward convolution of dy with the mirrored filter, so here the "source" is x or dy, and the
// "target" is y or dx. The weight gradient pairs the same elements, with dy as the target.
//
// A thread's slot is its share of the target channels: OUTS channels in each of GROUPS_AT_ONCE groups. Its weights
// come in parts that fit registers: INS source channels per group, one filter plane and, if ROLL_ROWS, one filter row.
#include "common/box.h"

struct Source { static HF_DEVICE constexpr Box box() { return {SOURCE_BOX}; } };
struct Target { static HF_DEVICE constexpr Box box() { return {TARGET_BOX}; } };

// Along one axis, target `o` and tap `t` meet source (o * Stride + t * Dilation - Pad) / Up, where that is whole.
// A tile starts at a multiple of Up, so within a tile's window all of this is known at compile time.
template <int SourceLength, int TargetLength, int Taps, int Stride, int Up, int Dilation, int Pad, int Tile>
struct Axis {
    static constexpr int taps = Taps, tile = Tile, targets = TargetLength;

    // The first source that target `o` can reach. The bias keeps the dividend positive, so that it rounds up.
    static HF_DEVICE constexpr int origin(int o) {
        constexpr int bias = Pad > 0 ? Pad : 0;
        return int(unsigned(o * Stride - Pad + Up - 1 + bias * Up) / Up) - bias;
    }
    static HF_DEVICE constexpr int span() { return ((Tile - 1) * Stride + (Taps - 1) * Dilation) / Up + 1; }
    static HF_DEVICE constexpr int last_origin() { return origin((TargetLength - 1) / Tile * Tile); }

    // The source that a target and a tap meet, or -1 if that is padding or lies between two sources.
    static HF_DEVICE constexpr int source(int o, int tap) {
        const unsigned scaled = o * Stride + tap * Dilation - Pad;
        return scaled < unsigned(SourceLength) * Up && scaled % Up == 0 ? int(scaled / Up) : -1;
    }

    // The same within a tile, as a place in its window: -1 if they meet nothing in any tile.
    static HF_DEVICE constexpr int place(int o, int tap) {
        const int scaled = o * Stride + tap * Dilation - Pad, at = scaled / Up;
        const bool padding = at >= SourceLength || at + last_origin() - origin(0) < 0;
        return scaled % Up || padding ? -1 : at - origin(0);
    }

    // The tap through which a tile's target meets a place in the window, or -1.
    static HF_DEVICE constexpr int tap(int o, int at) {
        const int scaled = (at + origin(0)) * Up + Pad - o * Stride, found = scaled / Dilation;
        return scaled >= 0 && scaled % Dilation == 0 && found < Taps && place(o, found) == at ? found : -1;
    }

    // All ones if a place in the window that starts at `start` is inside the tensor. Most places always are.
    static HF_DEVICE hf::u32 mask(int start, int at) {
        int inside = -1;
        if (origin(0) + at < 0) inside &= ~(start + at);
        if (last_origin() + at >= SourceLength) inside &= start + at - SourceLength;
        return inside >> 31;
    }

    // Zero where a target of the tile at `start` lies beyond the tensor, and yet meets a source under this tap.
    // For all but a few pairs of a target and a tap, the compiler knows that it does not.
    static HF_DEVICE hf::u32 overhang_mask(int start, int o, int tap) {
        const int last = (TargetLength - 1) / Tile * Tile + o;
        return last >= TargetLength && source(last, tap) >= 0 ? (start + o - TargetLength) >> 31 : ~0u;
    }
};

// A tile as its own window.
template <int Length, int Tile> using Plain = Axis<Length, Length, 1, 1, 1, 1, 0, Tile>;

using Planes = Axis<PLANES>;
using Rows = Axis<ROWS>;
using Columns = Axis<COLUMNS>;
using TileRows = Plain<Rows::targets, Rows::tile>;
using TileColumns = Plain<Columns::targets, Columns::tile>;
using HeldRows = hf::Either<ROLL_ROWS, Plain<1, 1>, Rows>;

constexpr int SOURCE_CHANNELS = GROUPS_AT_ONCE * INS, TARGET_CHANNELS = GROUPS_AT_ONCE * OUTS;
constexpr int SLOTS_PER_GROUP = OUTS_PER_GROUP / OUTS, SLOTS = GROUPS * OUTS_PER_GROUP / TARGET_CHANNELS;
constexpr int ROLLED_ROWS = Rows::taps / HeldRows::taps;
constexpr int PARTS = INS_PER_GROUP / INS * Planes::taps * ROLLED_ROWS;
constexpr int HELD = HeldRows::taps * Columns::taps * TARGET_CHANNELS * INS;

using Tile = float[Rows::tile][Columns::tile][TARGET_CHANNELS];

struct Part {
    int channel, plane, row;
    HF_DEVICE Part(unsigned part)
        : channel(part / ROLLED_ROWS / Planes::taps * INS), plane(part / ROLLED_ROWS % Planes::taps),
          row(part % ROLLED_ROWS) {}
};

// Backward data mirrors the filter by negative strides.
struct WeightStrides { Index first, group, out, in, plane, row, column; };
HF_DEVICE constexpr WeightStrides weight_strides() { return {WEIGHT_STRIDES}; }

// Where a slot's weight lies in the filter tensor.
HF_DEVICE Index weight_offset(unsigned slot, Part part, unsigned held) {
    constexpr WeightStrides stride = weight_strides();
    const int in = held % INS, channel = held / INS % TARGET_CHANNELS, tap = held / INS / TARGET_CHANNELS;
    const unsigned target = slot * TARGET_CHANNELS + channel;
    return stride.first + int(target / OUTS_PER_GROUP) * stride.group + int(target % OUTS_PER_GROUP) * stride.out
        + (part.channel + in) * stride.in + part.plane * stride.plane
        + (part.row + tap / Columns::taps) * stride.row + tap % Columns::taps * stride.column;
}

// The tiles of a box, and the boxes of the target. C counts slots.
HF_DEVICE constexpr Spread block_spread() { return {BLOCK}; }
HF_DEVICE constexpr Spread grid_spread() { return {GRID}; }

// The target element at which a block's tile starts. A thread takes WALK tiles, one below the other.
HF_DEVICE Point tile_start(const Point& block, const Point& tile = {}) {
    constexpr Spread spread = block_spread();
    constexpr PerAxis<int> size{1, TARGET_CHANNELS, 1, Rows::tile * WALK, Columns::tile};
    Point start;
    HF_UNROLL for (int axis = 0; axis < AXES; ++axis)
        start.at[axis] = (block.at[axis] * spread.count[axis] + tile.at[axis]) * size[axis];
    return start;
}

// The source element at which the window of a tile or a block starts.
HF_DEVICE Point window_start(const Point& start) {
    return {{start.at[N], int(unsigned(start.at[C]) / OUTS_PER_GROUP) * INS_PER_GROUP, Planes::origin(start.at[D]),
             Rows::origin(start.at[H]), Columns::origin(start.at[W])}};
}

HF_DEVICE Staged<Source> staged_source(const Point& block, T* buffer) { return {buffer, window_start(tile_start(block))}; }

// Takes every BLOCKS-th box of the grid, all of the same channels, through STAGES buffers in LDS. With two, one box
// arrives while another is used. fetch(box, buffer, is_first) starts the copies, and use(box, buffer) finds them done.
template <class Fetch, class Use>
HF_DEVICE void for_each_box(Fetch fetch, Use use) {
    constexpr Spread grid = grid_spread();
    const int turns = grid.total() == BLOCKS ? 1 : hf::ceil_div<unsigned>(grid.total() - blockIdx.x, BLOCKS);
    const auto box = [&](unsigned turn) { return grid.locate(blockIdx.x + turn * BLOCKS); };
    const auto buffer = [](unsigned turn) { return hf::lds<T>() + SOURCE_AT + turn % STAGES * STAGE_PITCH; };
    HF_NO_UNROLL for (int next = 0; next < turns + STAGES - 1; ++next) {
        if (STAGES > 1) hf::wait_copies<0>();
        if (next > 0) __syncthreads();
        if (next < turns) fetch(box(next), buffer(next), next == 0);
        hf::commit_copies();
        if (STAGES == 1) hf::wait_copies<0>(), __syncthreads();
        if (const int turn = next + 1 - STAGES; turn >= 0) use(box(turn), buffer(turn));
    }
}

HF_DEVICE bool in_target(const Point& point) {
    constexpr Box box = Target::box();
    bool inside = true;
    HF_UNROLL for (int axis = 0; axis < AXES; ++axis) inside &= point.at[axis] < box.length[axis];
    return inside;
}

// Reads one row of a window from LDS as floats, with zeros for padding. `left` is the window's first column.
// Padding is read too and then masked, so the block's LDS has a margin around the box.
template <class Shape, class Along, int Span, int Channels>
HF_DEVICE void read_row(float (&row)[Span][Channels], const T* from, int left, hf::u32 row_mask) {
    constexpr Box box = Shape::box();
    constexpr int lead = Along::origin(0) & (box.vector_w - 1), count = box.vector_w * box.vector_c;
    using Bits = hf::Either<(count * sizeof(T) >= 4), hf::u32, hf::u16>;
    constexpr int words = count * sizeof(T) / sizeof(Bits);
    HF_UNROLL for (int at = -lead; at < Span; at += box.vector_w) {
        hf::u32 mask = box.holds_padding(H) ? ~0u : row_mask;
        if (!box.holds_padding(W)) mask &= Along::mask(left, at);
        HF_UNROLL for (int channel = 0; channel < Channels; channel += box.vector_c) {
            auto bits = hf::bit_cast<hf::Vec<Bits, words>>(hf::load<count>(from + at * box.pitch[W] + channel * box.pitch[C]));
            HF_UNROLL for (int i = 0; i < words; ++i) bits[i] &= mask;
            const auto piece = hf::convert<float>(hf::bit_cast<hf::Vec<T, count>>(bits));
            HF_UNROLL for (int i = 0; i < count; ++i) {
                const int column = at + i % box.vector_w;
                if (column >= 0 && column < Span) row[column][channel + i / box.vector_w] = piece[i];
            }
        }
    }
}
