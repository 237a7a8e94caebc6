// The geometry of the static kernels for packed tensors. They see a tensor as OUTER images of depth x height x width
// pixels, each pixel being INNER elements: N and C for channels-last, N x C and 1 for channels-first.
//
// AXIS_D, AXIS_H and AXIS_W hold each axis's numbers. OFFSET can count the elements of a whole tensor.
#include "operation.h"

using Offset = OFFSET;
using Flat = hf::Either<sizeof(Offset) == 4, hf::u32, hf::u64>;  // unsigned, which makes division cheaper

// A tile is `Tile` neighbouring targets. It needs `span` sources, the first at `step` x the tile's number + `first`.
// In the backward, `Tile` is a multiple of the stride, so that every tile meets its sources in the same way.
template <int Size, int Outputs, int Window, int Pad, int Stride, int Tile = 1>
struct Axis {
    static constexpr int size = Size, outputs = Outputs, window = Window, tile = Tile;
    static constexpr int sources = BACKWARD ? Outputs : Size, targets = BACKWARD ? Size : Outputs;
    static constexpr int tiles = (targets + Tile - 1) / Tile;
    static constexpr int step = BACKWARD ? Tile / Stride : Tile * Stride;
    static constexpr int first = BACKWARD ? -((Window - 1 - Pad) / Stride) : -Pad;
    static constexpr int span = BACKWARD ? (Tile - 1 + Pad) / Stride - first + 1 : (Tile - 1) * Stride + Window;
    static constexpr bool clipped = Pad > 0 || (Outputs - 1) * Stride + Window > Size;
    // What an index is multiplied by to make room for this axis.
    static constexpr int radix = IMAGE_INDICES ? Size : Window;

    // Where in the window a tile's target and source meet, if they do.
    static HF_DEVICE constexpr int tap(int target, int source) {
        return BACKWARD ? target + Pad - (source + first) * Stride : source - target * Stride;
    }
    static HF_DEVICE constexpr bool meet(int target, int source) {
        return tap(target, source) >= 0 && tap(target, source) < Window;
    }

    static HF_DEVICE int source_at(int number, int source) { return number * step + first + source; }

    // In unrolled code, only the comparisons that can fail remain.
    static HF_DEVICE bool has_source(int number, int source) {
        return (first + source >= 0 || source_at(number, source) >= 0) &
               (source_at(tiles - 1, source) < sources || source_at(number, source) < sources);
    }
    static HF_DEVICE bool has_target(int number, int target) {
        return (tiles - 1) * Tile + target < targets || number * Tile + target < targets;
    }

    static HF_DEVICE int start(int output) { return output * Stride - Pad; }
    static HF_DEVICE int first_tap(int output) { return Pad ? hf::max(-start(output), 0) : 0; }

    // This axis's factor of an average.
    static HF_DEVICE float weight(int output) {
        if (COUNTS_PADDING || !clipped) return 1.0f / Window;
        const int taps = COUNTS_PADS_ONLY ? hf::min(Size + Pad - start(output), Window)
                                          : hf::min(Size - start(output), Window) - first_tap(output);
        if (Window <= 3) return taps == 3 ? 1.0f / 3 : taps == 2 ? 0.5f : 1.0f;
        return 1.0f / float(hf::max(taps, 1));
    }
};

using D = Axis<AXIS_D>;
using H = Axis<AXIS_H>;
using W = Axis<AXIS_W>;

constexpr int channel_vectors = INNER / VECTOR;
constexpr int source_image = D::sources * H::sources * W::sources * INNER;
constexpr int target_image = D::targets * H::targets * W::targets * INNER;
constexpr hf::i64 source_total = hf::i64(OUTER) * source_image;

// Takes the fastest coordinate off a flat position.
template <int Length, class Unsigned>
HF_DEVICE int peel(Unsigned& flat) {
    const int coordinate = flat % Length;
    flat /= Length;
    return coordinate;
}

HF_DEVICE constexpr int place(int d, int h, int w) { return (d * H::radix + h) * W::radix + w; }

// The index of an output's winner. Padding ties with a window of nothing but minus infinity, and must not be named.
HF_DEVICE INDEX index_of(int winner, int d, int h, int w) {
    const int inside = hf::max(winner, place(D::first_tap(d), H::first_tap(h), W::first_tap(w)));
    return INDEX(inside + (IMAGE_INDICES ? place(D::start(d), H::start(h), W::start(w)) : 0));
}

HF_DEVICE float average_weight(int d, int h, int w) { return D::weight(d) * H::weight(h) * W::weight(w); }
