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
    static constexpr bool overhangs = TargetLength % Tile != 0;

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

// The tiles of a block, and the blocks of the target. C counts slots.
HF_DEVICE constexpr Spread block_spread() { return {BLOCK}; }
HF_DEVICE constexpr Spread grid_spread() { return {GRID}; }

// The target element at which a block's tile starts. A thread takes WALK tiles, one below the other.
HF_DEVICE Point tile_start(const Point& block, const Point& tile) {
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

HF_DEVICE bool in_target(const Point& point) {
    constexpr Box box = Target::box();
    bool inside = true;
    HF_UNROLL for (int axis = 0; axis < AXES; ++axis) inside &= point.at[axis] < box.length[axis];
    return inside;
}

template <int Count>
HF_DEVICE hf::Vec<float, Count> read_masked(const T* from, hf::u32 mask) {
    using Bits = hf::Either<(Count * sizeof(T) >= 4), hf::u32, hf::u16>;
    constexpr int words = Count * sizeof(T) / sizeof(Bits);
    auto bits = hf::bit_cast<hf::Vec<Bits, words>>(hf::load<Count>(from));
    HF_UNROLL for (int i = 0; i < words; ++i) bits[i] &= mask;
    return hf::convert<float>(hf::bit_cast<hf::Vec<T, Count>>(bits));
}

// Reads one row of a window from LDS as floats, with zeros for padding. `left` is the window's first column.
// Padding is read too and then masked, so the block's LDS has a margin around the box.
template <class Shape, class Along, int Span, int Channels>
HF_DEVICE void read_row(float (&row)[Span][Channels], const T* from, int left, hf::u32 row_mask) {
    constexpr Box box = Shape::box();
    constexpr int lead = Along::origin(0) & (box.vector_w - 1), count = box.vector_w * box.vector_c;
    HF_UNROLL for (int at = -lead; at < Span; at += box.vector_w) {
        hf::u32 mask = box.holds_padding(H) ? ~0u : row_mask;
        if (!box.holds_padding(W)) mask &= Along::mask(left, at);
        HF_UNROLL for (int channel = 0; channel < Channels; channel += box.vector_c) {
            const auto piece = read_masked<count>(from + at * box.pitch[W] + channel * box.pitch[C], mask);
            HF_UNROLL for (int i = 0; i < count; ++i) {
                const int column = at + i % box.vector_w;
                if (column >= 0 && column < Span) row[column][channel + i / box.vector_w] = piece[i];
            }
        }
    }
}

// A source as a factor of the weight gradient. Beyond its edge dy reads as zeros, which must not meet an infinity.
HF_DEVICE float unless_overhanging(float source, const Point& start, int tile_y, int tap_y, int tile_x, int tap_x) {
    hf::u32 bits = hf::bit_cast<hf::u32>(source);
    if constexpr (HeldRows::overhangs) bits &= HeldRows::overhang_mask(start.at[H], tile_y, tap_y);
    if constexpr (Columns::overhangs) bits &= Columns::overhang_mask(start.at[W], tile_x, tap_x);
    return hf::bit_cast<float>(bits);
}
