// Any convolution, straight from its definition. Build parameters: T, INDEX and THREADS.
#include "epilogue.h"

using Elem = T;
using Index = INDEX;

struct Axes { Index at[5]; };
struct Spatial { Index at[3]; };

struct Shape {
    Axes x_lengths, x_strides, w_lengths, w_strides, y_lengths, y_strides;
    Spatial pads, strides, dilations;
    Index k_per_group;
    // The outputs are numbered in memory order, so that neighbouring threads write neighbouring elements.
    // `steps` tells how far apart in that order two outputs are that differ by one on an axis.
    Axes steps;
    Index outputs;
};

HF_DEVICE Axes place_of(Index number, const Axes& steps, const Axes& lengths) {
    Axes place;
    HF_UNROLL for (int axis = 0; axis < 5; ++axis) place.at[axis] = number / steps.at[axis] % lengths.at[axis];
    return place;
}

HF_DEVICE Index offset_of(const Axes& place, const Axes& strides) {
    Index offset = 0;
    HF_UNROLL for (int axis = 0; axis < 5; ++axis) offset += place.at[axis] * strides.at[axis];
    return offset;
}

// The place in x that meets place `o` of y under a tap, or -1 in the padding.
HF_DEVICE Index x_place(const Shape& s, int axis, Index o, Index tap) {
    const Index i = o * s.strides.at[axis] - s.pads.at[axis] + tap * s.dilations.at[axis];
    return i >= 0 && i < s.x_lengths.at[2 + axis] ? i : -1;
}

// The place in y that meets place `i` of x under a tap, or -1 if none does.
HF_DEVICE Index y_place(const Shape& s, int axis, Index i, Index tap) {
    const Index scaled = i + s.pads.at[axis] - tap * s.dilations.at[axis], o = scaled / s.strides.at[axis];
    return scaled >= 0 && o * s.strides.at[axis] == scaled && o < s.y_lengths.at[2 + axis] ? o : -1;
}

// One thread per output. Forward reads x and writes y, and backward data does the reverse.
template <bool Forward>
HF_DEVICE void convolve(const Elem* in, const Elem* w, Elem* out, const Shape& s, const Epilogue& epilogue) {
    const Axes& in_strides = Forward ? s.x_strides : s.y_strides;
    const Index written = Forward ? s.k_per_group : s.w_lengths.at[1];
    const Index summed = Forward ? s.w_lengths.at[1] : s.k_per_group;
    const Index in_step = in_strides.at[1], w_step = s.w_strides.at[Forward ? 1 : 0];
    for (Index number = Index(blockIdx.x) * THREADS + threadIdx.x; number < s.outputs; number += gridDim.x * THREADS) {
        const Axes at = place_of(number, s.steps, Forward ? s.y_lengths : s.x_lengths);
        const Index first_read = at.at[1] / written * summed;
        const Index k = Forward ? at.at[1] : first_read, c = Forward ? 0 : at.at[1] % written;
        const auto linked = [&](int axis, Index tap) {
            return Forward ? x_place(s, axis, at.at[2 + axis], tap) : y_place(s, axis, at.at[2 + axis], tap);
        };
        float sum = 0;
        for (Index tap_d = 0; tap_d < s.w_lengths.at[2]; ++tap_d) {
            const Index d = linked(0, tap_d);
            for (Index tap_h = 0; d >= 0 && tap_h < s.w_lengths.at[3]; ++tap_h) {
                const Index h = linked(1, tap_h);
                for (Index tap_w = 0; h >= 0 && tap_w < s.w_lengths.at[4]; ++tap_w) {
                    const Index column = linked(2, tap_w);
                    if (column < 0) continue;
                    const Elem* data = in + offset_of({{at.at[0], first_read, d, h, column}}, in_strides);
                    const Elem* weights = w + offset_of({{k, c, tap_d, tap_h, tap_w}}, s.w_strides);
                    float part = 0;
                    for (Index i = 0; i < summed; ++i)
                        part += hf::convert<float>(data[i * in_step]) * hf::convert<float>(weights[i * w_step]);
                    sum += part;
                }
            }
        }
        epilogue.store<1>(out, offset_of(at, Forward ? s.y_strides : s.x_strides), int(at.at[1]), hf::Vec<float, 1>{{sum}});
    }
}

HF_KERNEL(conv_naive_forward, THREADS, const Elem* __restrict__ x, const Elem* __restrict__ w, Elem* __restrict__ y,
          Shape shape EPILOGUE_PARAMETERS) {
    convolve<true>(x, w, y, shape, GIVEN_EPILOGUE);
}

HF_KERNEL(conv_naive_backward_data, THREADS, Elem* __restrict__ x, const Elem* __restrict__ w,
          const Elem* __restrict__ y, Shape shape EPILOGUE_PARAMETERS) {
    convolve<false>(y, w, x, shape, GIVEN_EPILOGUE);
}

// A team of threads shares each weight: `row_lanes` of them across the rows of y, times `column_lanes` along a row.
// A sum can have billions of terms, and fp32 would stop growing, so it is kept in fp64.
HF_KERNEL(conv_naive_backward_weights, THREADS, const Elem* __restrict__ x, Elem* __restrict__ w,
          const Elem* __restrict__ y, Shape s, int row_lanes, int column_lanes) {
    __shared__ double parts[THREADS];
    const int team = row_lanes * column_lanes, member = threadIdx.x % team, teams = THREADS / team;
    const Index height = s.y_lengths.at[3], depth = s.y_lengths.at[2], rows = s.y_lengths.at[0] * depth * height;
    for (Index first = Index(blockIdx.x) * teams; first < s.outputs; first += gridDim.x * teams) {
        const Index number = first + threadIdx.x / team;
        const bool wanted = number < s.outputs;
        const Axes at = place_of(number, s.steps, s.w_lengths);
        const Index k = at.at[0], c = k / s.k_per_group * s.w_lengths.at[1] + at.at[1];
        double sum = 0;
        for (Index row = member / column_lanes; wanted && row < rows; row += row_lanes) {
            const Index n = row / height / depth, y_d = row / height % depth, y_h = row % height;
            const Index x_d = x_place(s, 0, y_d, at.at[2]), x_h = x_place(s, 1, y_h, at.at[3]);
            if (x_d < 0 || x_h < 0) continue;
            const Elem* x_row = x + offset_of({{n, c, x_d, x_h, 0}}, s.x_strides);
            const Elem* y_row = y + offset_of({{n, k, y_d, y_h, 0}}, s.y_strides);
            for (Index o = member % column_lanes; o < s.y_lengths.at[4]; o += column_lanes) {
                const Index i = x_place(s, 2, o, at.at[4]);
                if (i < 0) continue;
                const float value = hf::convert<float>(x_row[i * s.x_strides.at[4]]);
                sum += value * hf::convert<float>(y_row[o * s.y_strides.at[4]]);
            }
        }
        if (team > 1) {
            parts[threadIdx.x] = sum;
            __syncthreads();
            for (int other = 1; member == 0 && other < team; ++other) sum += parts[threadIdx.x + other];
            __syncthreads();
        }
        if (wanted && member == 0) w[offset_of(at, s.w_strides)] = hf::convert<Elem>(float(sum));
    }
}
