// The statistics of a tensor that has been written, and the merging of their parts. The shape is an argument.
#include "statistics.h"

using fused::Moments;

HF_DEVICE void write(const Moments& moments, float* mean, float* variance, hf::i64 place) {
    mean[place] = moments.mean();
    if (WITH_VARIANCE) variance[place] = moments.variance();
}

#ifdef MERGED_CHANNELS

// A block takes so many channels of one image.
HF_KERNEL(merge_statistics, THREADS, const Moments* __restrict__ partials, float* mean, float* variance, int parts, int channels) {
    __shared__ Moments shared[THREADS];
    constexpr int rows = THREADS / MERGED_CHANNELS, together = 4;
    const int columns = hf::ceil_div(channels, MERGED_CHANNELS);
    const int channel = blockIdx.x % columns * MERGED_CHANNELS + threadIdx.x % MERGED_CHANNELS;
    const hf::i64 image = blockIdx.x / columns;
    Moments own{};
    for (int first = threadIdx.x / MERGED_CHANNELS; first < parts && channel < channels; first += rows * together) {
        Moments some[together];
        HF_UNROLL for (int i = 0; i < together; ++i)
            some[i] = hf::load_if<1>(first + i * rows < parts, partials + (image * parts + first + i * rows) * channels + channel)[0];
        HF_UNROLL for (int i = 0; i < together; ++i) own.merge(some[i]);
    }
    own = fused::merged_in_block<THREADS, MERGED_CHANNELS>(own, shared);
    if (threadIdx.x < MERGED_CHANNELS && channel < channels) write(own, mean, variance, image * channels + channel);
}

#else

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
// Without IN_PARTS there is one, and the kernel writes the statistics themselves.
HF_KERNEL(gather_statistics, THREADS, const T* __restrict__ data, Moments* __restrict__ partials, float* mean, float* variance, Shape shape) {
    __shared__ Moments shared[THREADS];
    constexpr int rows = THREADS / CHANNEL_LANES, together = 4;
    const int channels = shape.lengths[1], columns = hf::ceil_div(channels, CHANNEL_LANES * run_channels);
    const int channel = (blockIdx.x % columns * CHANNEL_LANES + threadIdx.x % CHANNEL_LANES) * run_channels;
    const Index image = blockIdx.x / columns, step = gridDim.y * rows;
    const T* start = data + image * shape.strides[0] + Index(hf::min(channel, channels - run_channels)) * shape.strides[1];

    Moments own[run_channels] = {};
    for (Index first = blockIdx.y * rows + threadIdx.x / CHANNEL_LANES; first < shape.runs; first += step * together) {
        hf::Vec<float, WIDTH> runs[together];
        int count = 0;
        HF_UNROLL for (int i = 0; i < together; ++i) {
            const bool exists = first + i * step < shape.runs;
            runs[i] = hf::convert<float>(hf::load<WIDTH>(start + shape.offset_of(exists ? first + i * step : first)));
            count += exists;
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
        if (threadIdx.x >= CHANNEL_LANES || channel >= channels) continue;
        const hf::i64 place = (hf::i64(image) * gridDim.y + blockIdx.y) * channels + channel + c;
        if (IN_PARTS) partials[place] = all;
        else write(all, mean, variance, place);
    }
}

#endif
