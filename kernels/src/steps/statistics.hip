// The statistics of a tensor that has been written, and the merging of their parts. The shape is an argument.
#include "statistics.h"

using fused::Moments;

#ifndef CHANNEL_LANES

// A block takes so many neighbouring statistics, a power of two, of the `count` that all images have.
HF_KERNEL(merge_statistics, THREADS, const Moments* __restrict__ partials, STATISTIC* mean, STATISTIC* variance, int parts,
          int channels, int count, int lanes) {
    __shared__ Moments shared[THREADS];
    constexpr int together = 4;
    const int rows = THREADS / lanes, row = threadIdx.x / lanes, place = blockIdx.x * lanes + threadIdx.x % lanes;
    partials += hf::i64(place / channels) * parts * channels + place % channels;
    Moments own{};
    for (int first = row; first < parts && place < count; first += rows * together) {
        Moments some[together];
        HF_UNROLL for (int i = 0; i < together; ++i)
            some[i] = hf::load_if<1>(first + i * rows < parts, partials + hf::i64(first + i * rows) * channels)[0];
        HF_UNROLL for (int i = 0; i < together; ++i) own.merge(some[i]);
    }
    for (int half = rows / 2; half > 0; half /= 2) {
        if (row >= half && row < 2 * half) shared[threadIdx.x] = own;
        __syncthreads();
        if (row < half) own.merge(shared[threadIdx.x + half * lanes]);
    }
    if (row == 0 && place < count) own.write(mean, variance, place);
}

#else
#include "norm_sums.h"

using Index = INDEX;
using Count = hf::Either<sizeof(Index) == 4, hf::u32, hf::u64>;
constexpr int run_channels = ALONG_CHANNELS ? WIDTH : 1, run_pixels = WIDTH / run_channels;

// The axes are N, C, D, H and W. A statistic has so many runs of WIDTH.
struct Shape {
    Index lengths[5], strides[5], runs;

    HF_DEVICE Index offset_of(Count run) const {
        Index offset = 0;
        HF_UNROLL for (int axis = 4; axis >= 2; --axis) {
            const int width = axis == 4 ? run_pixels : 1;
            const Count length = Count(lengths[axis]) / width, rest = length > 1 ? run / length : run;
            offset += (run - rest * length) * width * strides[axis], run = rest;
        }
        return offset + run * strides[0];
    }
};

// CHANNEL_LANES neighbouring threads take neighbouring channels, and the grid's second side is the parts.
HF_KERNEL(gather_statistics, THREADS, const T* __restrict__ data, Shape shape STATISTICS_OUTPUT_PARAMETERS NORM_SUMS_PARAMETERS) {
    __shared__ Moments shared[THREADS];
    constexpr int rows = THREADS / CHANNEL_LANES, together = 4;
    const int channels = shape.lengths[1], columns = hf::ceil_div(channels, CHANNEL_LANES * run_channels);
    const int channel = (blockIdx.x % columns * CHANNEL_LANES + threadIdx.x % CHANNEL_LANES) * run_channels;
    const Index image = blockIdx.x / columns, step = gridDim.y * rows;
    const T* start = data + image * shape.strides[0] + Index(hf::min(channel, channels - run_channels)) * shape.strides[1];

    const fused::StatisticsOutput output GIVEN_STATISTICS_OUTPUT;
    const fused::SavedNorm norm GIVEN_NORM;
    fused::NormChannel saved[run_channels];
    if constexpr (NORM_SUMS)
        HF_UNROLL for (int c = 0; c < run_channels; ++c) saved[c] = norm.channel(hf::min(channel, channels - run_channels) + c);
    Moments own[run_channels] = {};
    for (Index first = blockIdx.y * rows + threadIdx.x / CHANNEL_LANES; first < shape.runs; first += step * together) {
        hf::Vec<float, WIDTH> runs[together], inputs[together];
        int count = 0;
        HF_UNROLL for (int i = 0; i < together; ++i) {
            const bool exists = first + i * step < shape.runs;
            const Index offset = shape.offset_of(exists ? first + i * step : first);
            runs[i] = hf::convert<float>(hf::load<WIDTH>(start + offset));
            if constexpr (NORM_SUMS) inputs[i] = hf::convert<float>(hf::load<WIDTH>(norm.input + (start - data) + offset));
            count += exists;
        }
        if constexpr (NORM_SUMS) {
            HF_UNROLL for (int i = 0; i < together * WIDTH; ++i)
                saved[i % run_channels].add(own[i % run_channels], runs[i / WIDTH][i % WIDTH], inputs[i / WIDTH][i % WIDTH], i / WIDTH < count);
            continue;
        }
        HF_UNROLL for (int c = 0; c < run_channels; ++c) {
            const float pivot = own[c].pivot(runs[0][c]);
            float deviations = 0, squared = 0;
            HF_UNROLL for (int i = 0; i < together * run_pixels; ++i) {
                const float deviation = i / run_pixels < count ? runs[i / run_pixels][c + i % run_pixels] - pivot : 0;
                deviations += deviation, squared += deviation * deviation;
            }
            own[c].add(count * run_pixels, pivot, deviations, squared);
        }
    }
    HF_UNROLL for (int c = 0; c < run_channels; ++c) {
        const Moments all = fused::merged_in_block<THREADS, CHANNEL_LANES>(own[c], shared);
        if (threadIdx.x < CHANNEL_LANES && channel < channels)
            output.write(all, (hf::i64(image) * gridDim.y + blockIdx.y) * channels + channel + c);
    }
}

#endif
