// Any convolution, straight from its definition. Build parameters: T, INDEX and THREADS.
#include "definition.h"
#include "steps/epilogue.h"
#include "steps/reshaping.h"

using Index = INDEX;
using Axes = Definition<Index>::Axes;

struct Shape : Definition<Index> {
    // The outputs are numbered in memory order, so that neighbouring threads write neighbouring elements.
    // `steps` tells how far apart in that order two outputs are that differ by one on an axis.
    // `lengths` and `output_strides` are those of the tensor that is written, which a store step may have made from y.
    Axes steps, lengths, output_strides;
    Index outputs;

    HF_DEVICE Axes place_of(Index number) const {
        Axes place;
        HF_UNROLL for (int axis = 0; axis < 5; ++axis) place.at[axis] = number / steps.at[axis] % lengths.at[axis];
        return place;
    }
};

// One thread per output. Forward reads x and writes y, and backward data does the reverse.
template <bool Forward>
HF_DEVICE void convolve(const T* in, const T* w, T* out, const Shape& s, const Prologue& prologue, const Epilogue& epilogue) {
    for (Index number = Index(blockIdx.x) * THREADS + threadIdx.x; number < s.outputs; number += gridDim.x * THREADS) {
        const Axes place = s.place_of(number);
        const Index offset = s.offset_of(place, s.output_strides);
        hf::store(out + offset, hf::convert<T>(fused::combined(place, Forward ? s.y_lengths : s.x_lengths, [&](const Axes& at) {
            const hf::Vec<float, 1> sum{{s.data_sum<Forward, false>(in, w, at, prologue)}};
            return epilogue.apply(sum, epilogue.terms<1>(int(at.at[1])), epilogue.residual_at<1>(offset), epilogue.activated_at<1>(offset));
        })));
    }
}

HF_KERNEL(conv_naive_forward, THREADS, const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y,
          Shape shape PROLOGUE_PARAMETERS EPILOGUE_PARAMETERS) {
    convolve<true>(x, w, y, shape, GIVEN_PROLOGUE, GIVEN_EPILOGUE);
}

HF_KERNEL(conv_naive_backward_data, THREADS, T* __restrict__ x, const T* __restrict__ w, const T* __restrict__ y,
          Shape shape PROLOGUE_PARAMETERS EPILOGUE_PARAMETERS) {
    convolve<false>(y, w, x, shape, GIVEN_PROLOGUE, GIVEN_EPILOGUE);
}

// A team of threads shares each weight: `row_lanes` of them across the rows of y, times `column_lanes` along a row.
HF_KERNEL(conv_naive_backward_weights, THREADS, const T* __restrict__ x, T* __restrict__ w, const T* __restrict__ y,
          Shape s, int row_lanes, int column_lanes) {
    __shared__ double parts[THREADS];
    const int team = row_lanes * column_lanes, member = threadIdx.x % team, teams = THREADS / team;
    for (Index first = Index(blockIdx.x) * teams; first < s.outputs; first += gridDim.x * teams) {
        const Index number = first + threadIdx.x / team;
        const bool wanted = number < s.outputs;
        const Axes at = s.place_of(number);
        double sum = wanted ? s.weight_sum(x, y, at, member / column_lanes, row_lanes, member % column_lanes, column_lanes) : 0;
        if (team > 1) {
            parts[threadIdx.x] = sum;
            __syncthreads();
            for (int other = 1; member == 0 && other < team; ++other) sum += parts[threadIdx.x + other];
            __syncthreads();
        }
        if (wanted && member == 0) w[s.offset_of(at, s.w_strides)] = hf::convert<T>(float(sum));
    }
}
