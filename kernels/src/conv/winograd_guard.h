// Winograd's transform mixes all of a window, so every result of it gets the rounding errors of the largest. An outlier
// would drown the results that do not depend on it, and an infinity would make NaNs of them. The inverse transform
// finds such windows, and each wave computes its own again as plain sums.
#include "definition.h"

using Convolution = Definition<INDEX>;
using Axes = Convolution::Axes;
using Results = float[window_rows][window_columns];

// Whether the first `rows` x `columns` results cannot be trusted, given the largest term that they were summed from.
//
// A result can be tiny by chance, but an outlier leaves a whole row or column of them tiny. So the longer those are, the
// less tiny they need be. On random data about one 4 x 4 window in 10^6 is computed again for nothing.
HF_DEVICE bool is_spoilt(const Results& results, int rows, int columns, float largest) {
    const int line = hf::min(rows, columns);
    const float tiny = largest * (line >= 4 ? 0x1p-10f : line == 3 ? 0x1p-11f : line == 2 ? 0x1p-12f : 0x1p-14f);
    const float drowned = largest * 0x1p-17f;  // several outliers may spare less than a line
    int tiny_count = 0, drowned_count = 0;
    bool finite = true;
    HF_UNROLL for (int i = 0; i < window_rows; ++i) {
        HF_UNROLL for (int j = 0; j < window_columns; ++j) {
            const float size = i < rows && j < columns ? fabsf(results[i][j]) : largest;
            finite &= hf::is_finite(size);
            tiny_count += size < tiny;
            drowned_count += size < drowned;
        }
    }
    return line > 0 && (!finite || tiny_count >= line || drowned_count >= 2);
}

// A result sums products of the image with the `other` input: the filter or, for the filter's gradient, dy. A lane takes
// a run of so many neighbours in a row of that input, and multiplies them for all of a window's results.
constexpr int run_length = PLANE_COLUMNS + 1 - window_columns;

// The run starts at (`z`, `row`, `column`). `summed` is its channel in the group, or for the filter's gradient its image.
HF_DEVICE void add_run(Results& sums, const float* image, const float* other, const Convolution& c, const Axes& window,
                       int summed, int z, int row, int column) {
    const auto [outer, channel, depth, top, left] = window.at;
    const INDEX c_per_group = c.w_lengths.at[1], pad_h = c.pads.at[1], pad_w = c.pads.at[2];
    Axes in_image, in_other;
    if constexpr (WEIGHT_GRADIENT) {
        in_image = {{summed, outer / c.k_per_group * c_per_group + channel, c.x_place(0, z, depth), row - pad_h, column - pad_w}};
        in_other = {{summed, outer, z, row, column}};
    } else if constexpr (BACKWARD) {
        const INDEX k = channel / c_per_group * c.k_per_group + summed;
        in_image = {{outer, k, c.y_place(0, depth, z), top + pad_h - row, left + pad_w - (run_length - 1)}};
        in_other = {{k, channel % c_per_group, z, row, 0}};
    } else {
        in_image = {{outer, channel / c.k_per_group * c_per_group + summed, c.x_place(0, depth, z), top - pad_h + row, left - pad_w}};
        in_other = {{channel, summed, z, row, 0}};
    }
    if (in_image.at[2] < 0) return;
    const Axes &lengths = BACKWARD ? c.y_lengths : c.x_lengths, &strides = BACKWARD ? c.y_strides : c.x_strides;
    const Axes& other_strides = WEIGHT_GRADIENT ? c.y_strides : c.w_strides;
    other += c.offset_of(in_other, other_strides);
    const int count = WEIGHT_GRADIENT ? c.y_lengths.at[4] - column : run_length;
    float factors[run_length];
    HF_UNROLL for (int b = 0; b < run_length; ++b)
        factors[b] = hf::load_if<1>(b < count, other + (BACKWARD ? run_length - 1 - b : b) * other_strides.at[4])[0];
    HF_UNROLL for (int i = 0; i < window_rows; ++i) {
        HF_UNROLL for (int j = 0; j < PLANE_COLUMNS; ++j) {
            const Axes at{{in_image.at[0], in_image.at[1], in_image.at[2], in_image.at[3] + i, in_image.at[4] + j}};
            const bool inside = unsigned(at.at[3]) < lengths.at[3] && unsigned(at.at[4]) < lengths.at[4];
            const float value = hf::load_if<1>(inside, image + c.offset_of(at, strides))[0];
            HF_UNROLL for (int b = 0; b < run_length; ++b)
                if (unsigned(j - b) < window_columns && b < count) sums[i][j - b] += value * factors[b];
        }
    }
}

// Calls `store(sums)` in each lane whose window is spoilt. All of a wave's lanes take part.
template <class Store>
HF_DEVICE void mend(bool spoilt, const Axes& own, const float* image, const float* other, const Convolution& c, Store store) {
    if (__builtin_expect(!hf::any_lane(spoilt), 1)) return;
    const Axes& lengths = WEIGHT_GRADIENT ? c.y_lengths : c.w_lengths;
    const unsigned across = hf::ceil_div<unsigned>(lengths.at[4], run_length), down = lengths.at[3], deep = lengths.at[2];
    const unsigned runs = across * down * deep * (BACKWARD ? c.k_per_group : lengths.at[WEIGHT_GRADIENT ? 0 : 1]);
    HF_NO_UNROLL for (int lane = 0; lane < HF_WAVE; ++lane) {
        if (!hf::shuffle(int(spoilt), lane)) continue;
        const Axes window = hf::shuffle(own, lane);
        Results sums = {};
        HF_NO_UNROLL for (unsigned run = hf::lane(); run < runs; run += HF_WAVE)
            add_run(sums, image, other, c, window, run / across / down / deep, run / across / down % deep, run / across % down, run % across * run_length);
        HF_UNROLL for (int i = 0; i < window_rows; ++i)
            HF_UNROLL for (int j = 0; j < window_columns; ++j) sums[i][j] = hf::wave_sum(sums[i][j]);
        if (hf::lane() == lane) store(sums);
    }
}
