// Winograd's transform mixes all of a window, so every result of it gets the rounding errors of the largest. An outlier
// would drown the results that do not depend on it, and an infinity would make NaNs of them. The inverse transform
// finds such windows, and each wave computes its own again as plain sums.

// Each result of a window is a sum over items, each a window of the image times a smaller one of the other input.
// For the filter's gradient, that input is the result's gradient and the items are its windows. Otherwise it is the
// filter, and the items are its channels and depths.
struct InputStrides { INDEX group, outer, channel, depth, row, column; };
struct Inputs {
    InputStrides image, other;
    INDEX other_origin;  // backward data mirrors the filter by negative strides
};
struct Items {
    int count, radix[3];  // fastest first
    int written;          // results' channels in a group
    int image_lengths[3], origins[3];
    int depth_step, depth_tap_step, depth_divisor;  // the image's depth is (d * step + z * tap_step + origin) / divisor
    int other_height, other_width;
};

// Where a window of results lies in its tensor.
struct Window { int outer, channel, depth, top, left; };

using Results = float[window_rows][window_columns];
constexpr int other_rows = PLANE_ROWS + 1 - window_rows, other_columns = PLANE_COLUMNS + 1 - window_columns;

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

HF_DEVICE void add_item(Results& sums, const float* image, const float* other, const Inputs& strides, const Items& items,
                        const Window& window, int item) {
    const int fastest = item % items.radix[0], rest = item / items.radix[0];
    const int written = WEIGHT_GRADIENT ? window.outer : window.channel, group = written / items.written;
    int outer = window.outer, channel = fastest, d = window.depth, z = rest, top = window.top, left = window.left;
    int rows = other_rows, columns = other_columns;
    other += strides.other_origin + group * strides.other.group;
    if constexpr (WEIGHT_GRADIENT) {
        channel = window.channel, z = window.depth;
        left = fastest * other_columns, top = rest % items.radix[1] * other_rows;
        d = rest / items.radix[1] % items.radix[2], outer = rest / items.radix[1] / items.radix[2];
        rows = items.other_height - top, columns = items.other_width - left;
        other += outer * strides.other.outer + written % items.written * strides.other.channel + d * strides.other.depth +
                 top * strides.other.row + left * strides.other.column;
    } else {
        other += written % items.written * strides.other.outer + channel * strides.other.channel + z * strides.other.depth;
    }
    const int scaled = d * items.depth_step + z * items.depth_tap_step + items.origins[0], depth = scaled / items.depth_divisor;
    if (scaled < 0 || depth * items.depth_divisor != scaled || depth >= items.image_lengths[0]) return;
    image += group * strides.image.group + outer * strides.image.outer + channel * strides.image.channel + depth * strides.image.depth;

    // Rolled up, so that this rare path takes no more registers than the transform.
    HF_NO_UNROLL for (int a = 0; a < hf::min(rows, other_rows); ++a) {
        float factors[other_columns];
        HF_UNROLL for (int b = 0; b < other_columns; ++b)
            factors[b] = hf::load_if<1>(b < columns, other + (a * strides.other.row + b * strides.other.column))[0];
        HF_UNROLL for (int i = 0; i < window_rows; ++i) {
            const int h = top + items.origins[1] + a + i;
            HF_UNROLL for (int j = 0; j < PLANE_COLUMNS; ++j) {
                const int w = left + items.origins[2] + j;
                const bool inside = unsigned(h) < items.image_lengths[1] && unsigned(w) < items.image_lengths[2];
                const float value = hf::load_if<1>(inside, image + (h * strides.image.row + w * strides.image.column))[0];
                HF_UNROLL for (int b = 0; b < other_columns; ++b)
                    if (unsigned(j - b) < window_columns && b < columns) sums[i][j - b] += value * factors[b];
            }
        }
    }
}

// Calls `store(sums)` in each lane whose window is spoilt. All of a wave's lanes take part.
template <class Store>
HF_DEVICE void mend(bool spoilt, const Window& own, const float* image, const float* other, const Inputs& strides,
                    const Items& items, Store store) {
    if (__builtin_expect(!hf::any_lane(spoilt), 1)) return;
    HF_NO_UNROLL for (int lane = 0; lane < HF_WAVE; ++lane) {
        if (!hf::shuffle(int(spoilt), lane)) continue;
        const Window window = hf::shuffle(own, lane);
        Results sums = {};
        HF_NO_UNROLL for (int item = hf::lane(); item < items.count; item += HF_WAVE)
            add_item(sums, image, other, strides, items, window, item);
        HF_UNROLL for (int i = 0; i < window_rows; ++i)
            HF_UNROLL for (int j = 0; j < window_columns; ++j) sums[i][j] = hf::wave_sum(sums[i][j]);
        if (hf::lane() == lane) store(sums);
    }
}
