// A convolution's sums, straight from its definition. `Geometry.fields` in solvers/conv/geometry.py fills it in.
//
// A kernel that pads its product with zeros makes a NaN wherever one of those meets an infinity or a NaN. It then asks
// here for the sums that were spoilt.
#include "steps/prologue.h"

template <class Index>
struct Definition {
    struct Axes { Index at[5]; };
    struct Spatial { Index at[3]; };

    Axes x_lengths, x_strides, w_lengths, w_strides, y_lengths, y_strides;
    Spatial pads, strides, dilations;
    Index k_per_group;

    static HF_DEVICE Index offset_of(const Axes& place, const Axes& strides) {
        Index offset = 0;
        HF_UNROLL for (int axis = 0; axis < 5; ++axis) offset += place.at[axis] * strides.at[axis];
        return offset;
    }

    // The place in x that meets place `o` of y under a tap, or -1 in the padding.
    HF_DEVICE Index x_place(int axis, Index o, Index tap) const {
        const Index i = o * strides.at[axis] - pads.at[axis] + tap * dilations.at[axis];
        return i >= 0 && i < x_lengths.at[2 + axis] ? i : -1;
    }

    // The place in y that meets place `i` of x under a tap, or -1 if none does.
    HF_DEVICE Index y_place(int axis, Index i, Index tap) const {
        const Index scaled = i + pads.at[axis] - tap * dilations.at[axis], o = scaled / strides.at[axis];
        return scaled >= 0 && o * strides.at[axis] == scaled && o < y_lengths.at[2 + axis] ? o : -1;
    }

    // One element of y from x if `Forward`, and else one of x from y. The input passes through the load steps.
    // `Mending` is for a kernel's rare path. It keeps the code small, and ends at the first NaN, since all may be NaNs.
    template <bool Forward, bool Mending>
    HF_DEVICE float data_sum(const T* in, const T* w, const Axes& at, const Prologue& prologue) const {
        const Axes& in_strides = Forward ? x_strides : y_strides;
        const Index written = Forward ? k_per_group : w_lengths.at[1], summed = Forward ? w_lengths.at[1] : k_per_group;
        const Index in_step = in_strides.at[1], w_step = w_strides.at[Forward ? 1 : 0];
        const Index first_read = at.at[1] / written * summed;
        const Index k = Forward ? at.at[1] : first_read, c = Forward ? 0 : at.at[1] % written;
        const auto linked = [&](int axis, Index tap) {
            return Forward ? x_place(axis, at.at[2 + axis], tap) : y_place(axis, at.at[2 + axis], tap);
        };
        const auto loaded = [&](T element, Index channel) {
            if constexpr (Prologue::is_empty) return element;
            const auto gate = prologue.gates_at<1>(at.at[0] * (Forward ? x_lengths : y_lengths).at[1] + channel);
            return prologue.finish(hf::Vec<float, 1>{{hf::convert<float>(element)}}, prologue.terms<1>(int(channel)), gate)[0];
        };
        float sum = 0;
        HF_NO_UNROLL for (Index tap_d = 0; tap_d < w_lengths.at[2]; ++tap_d) {
            const Index d = linked(0, tap_d);
            HF_NO_UNROLL for (Index tap_h = 0; d >= 0 && tap_h < w_lengths.at[3]; ++tap_h) {
                const Index h = linked(1, tap_h);
                HF_NO_UNROLL for (Index tap_w = 0; h >= 0 && tap_w < w_lengths.at[4]; ++tap_w) {
                    const Index column = linked(2, tap_w);
                    if (column < 0) continue;
                    const T* data = in + offset_of({{at.at[0], first_read, d, h, column}}, in_strides);
                    const T* weights = w + offset_of({{k, c, tap_d, tap_h, tap_w}}, w_strides);
                    const auto term = [&](Index i) {
                        return hf::convert<float>(loaded(data[i * in_step], first_read + i)) * hf::convert<float>(weights[i * w_step]);
                    };
                    float part = 0;
                    if constexpr (Mending) {
                        HF_NO_UNROLL for (Index i = 0; i < summed && part == part; ++i) part += term(i);
                    } else {
                        for (Index i = 0; i < summed; ++i) part += term(i);
                    }
                    sum += part;
                    if (Mending && sum != sum) return sum;
                }
            }
        }
        return sum;
    }

    // One element of w, over every `row_step`-th row of y and every `column_step`-th column, from those given.
    // It can have billions of terms, and fp32 would stop growing, so it is kept in fp64.
    HF_DEVICE double weight_sum(const T* x, const T* y, const Axes& at, Index first_row, Index row_step,
                                Index first_column, Index column_step) const {
        const Index height = y_lengths.at[3], depth = y_lengths.at[2], rows = y_lengths.at[0] * depth * height;
        const Index k = at.at[0], c = k / k_per_group * w_lengths.at[1] + at.at[1];
        double sum = 0;
        HF_NO_UNROLL for (Index row = first_row; row < rows; row += row_step) {
            const Index n = row / height / depth, y_d = row / height % depth, y_h = row % height;
            const Index x_d = x_place(0, y_d, at.at[2]), x_h = x_place(1, y_h, at.at[3]);
            if (x_d < 0 || x_h < 0) continue;
            const T* x_row = x + offset_of({{n, c, x_d, x_h, 0}}, x_strides);
            const T* y_row = y + offset_of({{n, k, y_d, y_h, 0}}, y_strides);
            HF_NO_UNROLL for (Index o = first_column; o < y_lengths.at[4]; o += column_step) {
                const Index i = x_place(2, o, at.at[4]);
                if (i >= 0) sum += hf::convert<float>(x_row[i * x_strides.at[4]]) * hf::convert<float>(y_row[o * y_strides.at[4]]);
            }
        }
        return sum;
    }
};
