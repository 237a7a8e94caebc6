// Convolution with few channels in a group, on the vector units, with the whole shape as an argument.
//
// Forward and backward data are one sum, as in igemm_view.h: an image and a filter give a result. A thread computes
// VECTOR neighbouring channels, which is above 1 only for a depthwise problem with channels last. Windows overlap in the
// caches, not in LDS. solvers/conv/direct/dynamic.py fills in the structs.
#include "common/block_sum.h"
#include "platform/buffer.h"
#include "tile/split_k.h"
#include "steps/epilogue.h"

using hf::u32;
constexpr int taps_together = 3;  // along an axis: their loads are all issued before the first is used

// One spatial axis. The image is read at (pixel * step + origin + tap * tap_step) / divisor, where that is whole.
// All of this wraps round, so what lies before the image is past `limit` too.
struct Dimension {
    hf::Divisor pixels, divisor;
    u32 step, origin, tap_step, limit, taps, image_stride, filter_stride, result_stride;
};

// `outer` is the stride of n in the image and the result, and of the result's channel in the filter.
struct Strides { u32 group, outer, channel; };

struct Shape {
    Dimension dimensions[3];
    Strides image, filter, result;
    hf::Divisor group_channels;  // of the result
    int channels, reduced, pixels;

    HF_DEVICE u32 of_channel(int channel, u32 group_stride, u32 stride) const {
        const int group = group_channels.divide(channel);
        return group * group_stride + (channel - group * group_channels) * stride;
    }

    HF_DEVICE int weights() const { return channels * reduced * dimensions[0].taps * dimensions[1].taps * dimensions[2].taps; }

    // Where a weight lies in the filter, from its number in the order (reduced channel, depth, height, width, channel).
    HF_DEVICE u32 weight_offset(u32 number) const {
        u32 offset = of_channel(number % channels, filter.group, filter.outer);
        number /= channels;
        HF_UNROLL for (int j = 2; j >= 0; --j) {
            offset += number % dimensions[j].taps * dimensions[j].filter_stride;
            number /= dimensions[j].taps;
        }
        return offset + number * filter.channel;
    }
};

// A place in the image, which may lie in the padding or between two pixels.
struct Place {
    u32 offset;
    bool inside;

    template <bool Divides>
    HF_DEVICE Place along(const Dimension& dim, u32 corner, u32 tap) const {
        const u32 scaled = corner + tap * dim.tap_step, at = Divides ? dim.divisor.divide(scaled & 0x7fffffff) : scaled;
        const bool exists = (tap < dim.taps) & (scaled < dim.limit) & (!Divides || at * dim.divisor.value == scaled);
        return {offset + (Divides ? at : tap * dim.tap_step) * dim.image_stride, bool(inside & exists)};
    }
};

// One pixel of the result. `corner` is where its window starts along each axis. Unless that must be divided, the offset
// of `sample` includes it, so that a tap adds the same to every thread's offset.
template <bool Divides>
struct Pixel {
    Place sample;
    u32 result, corner[3];

    Pixel() = default;
    HF_DEVICE Pixel(const Shape& shape, int number) {
        sample = {0, number < shape.pixels};
        result = 0;
        HF_UNROLL for (int j = 2; j >= 0; --j) {
            const Dimension& dim = shape.dimensions[j];
            const int rest = dim.pixels.divide(number), at = number - rest * dim.pixels;
            corner[j] = at * dim.step + dim.origin;
            if (!Divides) sample.offset += corner[j] * dim.image_stride;
            result += at * dim.result_stride;
            number = rest;
        }
        sample.offset += number * shape.image.outer;
        result += number * shape.result.outer;
    }
};

using Values = hf::Vec<T, VECTOR>;
using Sums = hf::Vec<float, VECTOR>;

// Without a buffer descriptor, a place outside reads the tensor's first element, so that no load waits behind a branch.
template <bool Buffered = BUFFERED>
HF_DEVICE Values fetch(const T* tensor, Place place) {
    if constexpr (Buffered) return hf::load_if<VECTOR>(place.inside, hf::readable<Buffered>(tensor) + int(place.offset));
    else return hf::load<VECTOR>(tensor + (place.inside ? place.offset : 0));
}

// A place outside adds nothing, even where the factor is infinite.
HF_DEVICE void add_product(Sums& sums, Values factors, Values values, Place place) {
    const Sums left = hf::convert<float>(factors), right = hf::convert<float>(values);
    HF_UNROLL for (int e = 0; e < VECTOR; ++e) {
        const float sum = sums[e] + left[e] * right[e];
        sums[e] = place.inside ? sum : sums[e];
    }
}

// Moves a counter on. If that takes it to its end, it starts again and the result is 1.
HF_DEVICE u32 carries(u32& counter, u32 step, u32 end) {
    const bool ends = counter + step >= end;
    counter = ends ? 0 : counter + step;
    return ends;
}

// Copies the filter into the order of `weight_offset`, in which neighbouring channels are neighbours.
HF_KERNEL(pack_weights, THREADS, const T* __restrict__ filter, T* __restrict__ packed, Shape shape) {
    const int number = blockIdx.x * THREADS + threadIdx.x;
    if (number < shape.weights()) packed[number] = filter[shape.weight_offset(number)];
}

// Threads are numbered by their vector of channels and their lane, either of which may be the faster, and then by their
// piece of the result. A piece has RUN pixels for each lane.
struct Threads {
    hf::Divisor faster, slower;
    int channels_faster;
};

template <bool Divides>
HF_DEVICE void convolve(const T* image, const T* filter, T* result, const Shape& shape, const Threads& threads,
                        const Epilogue& epilogue) {
    const int number = blockIdx.x * THREADS + threadIdx.x, rest = threads.faster.divide(number);
    const int piece = threads.slower.divide(rest), fast = number - rest * threads.faster, slow = rest - piece * threads.slower;
    const int channel = VECTOR * (threads.channels_faster ? fast : slow), lane = threads.channels_faster ? slow : fast;
    const int lanes = threads.channels_faster ? threads.slower.value : threads.faster.value;

    Pixel<Divides> pixels[RUN];
    HF_UNROLL for (int i = 0; i < RUN; ++i) pixels[i] = Pixel<Divides>(shape, (piece * RUN + i) * lanes + lane);
    const Dimension &depth = shape.dimensions[0], &height = shape.dimensions[1], &width = shape.dimensions[2];
    const u32 first_read = shape.of_channel(channel, shape.image.group, 0);
    const u32 first_weight = shape.of_channel(channel, shape.filter.group, shape.filter.outer);

    Sums sums[RUN] = {};
    // One loop, because the compilers give each level of a nest its own copy of every offset, in registers.
    u32 c = 0, z = 0, y = 0, x = 0;
    HF_NO_UNROLL while (c < u32(shape.reduced)) {
        const u32 row = first_weight + c * shape.filter.channel + z * depth.filter_stride + y * height.filter_stride;
        Values weights[taps_together], values[RUN][taps_together];
        Place places[RUN][taps_together];
        HF_UNROLL for (int t = 0; t < taps_together; ++t)
            weights[t] = fetch(filter, {row + (x + t) * width.filter_stride, x + t < width.taps});
        HF_UNROLL for (int i = 0; i < RUN; ++i) {
            const Place start{pixels[i].sample.offset + first_read + c * shape.image.channel, pixels[i].sample.inside};
            const Place plane = start.along<Divides>(depth, pixels[i].corner[0], z);
            const Place line = plane.along<Divides>(height, pixels[i].corner[1], y);
            HF_UNROLL for (int t = 0; t < taps_together; ++t) {
                places[i][t] = line.along<Divides>(width, pixels[i].corner[2], x + t);
                values[i][t] = fetch(image, places[i][t]);
            }
        }
        HF_UNROLL for (int i = 0; i < RUN; ++i)
            HF_UNROLL for (int t = 0; t < taps_together; ++t) add_product(sums[i], weights[t], values[i][t], places[i][t]);
        c += carries(z, carries(y, carries(x, taps_together, width.taps), height.taps), depth.taps);
    }
    const u32 first_written = shape.of_channel(channel, shape.result.group, shape.result.channel);
    HF_UNROLL for (int i = 0; i < RUN; ++i)
        if (pixels[i].sample.inside) epilogue.store<VECTOR>(result, first_written + pixels[i].result, channel, sums[i]);
}

HF_KERNEL(direct_dynamic, THREADS, const T* __restrict__ image, const T* __restrict__ filter, T* __restrict__ result,
          Shape shape, Threads threads EPILOGUE_PARAMETERS) {
    convolve<false>(image, filter, result, shape, threads, GIVEN_EPILOGUE);
}

// Backward data with a stride, where only some taps meet a pixel of the image.
HF_KERNEL(direct_dynamic_strided, THREADS, const T* __restrict__ image, const T* __restrict__ filter,
          T* __restrict__ result, Shape shape, Threads threads EPILOGUE_PARAMETERS) {
    convolve<true>(image, filter, result, shape, threads, GIVEN_EPILOGUE);
}

// A block sums one slice of the pixels for `across` vectors of channels, one reduced channel and a square of taps.
HF_KERNEL(direct_dynamic_weights, THREADS, const T* __restrict__ image, const T* __restrict__ result,
          float* __restrict__ partials, Shape shape, int across, int per_slice) {
    const Dimension &depth = shape.dimensions[0], &height = shape.dimensions[1], &width = shape.dimensions[2];
    u32 number = blockIdx.x;
    const auto digit = [&](u32 radix) {
        const u32 value = number % radix;
        number /= radix;
        return value;
    };
    const u32 x = digit(hf::ceil_div<u32>(width.taps, taps_together)) * taps_together;
    const u32 y = digit(hf::ceil_div<u32>(height.taps, taps_together)) * taps_together;
    const u32 z = digit(depth.taps), c = digit(shape.reduced);
    const int own = VECTOR * (digit(hf::ceil_div(shape.channels, VECTOR * across)) * across + threadIdx.x % across);
    const int slice = number, channel = hf::min(own, shape.channels - VECTOR);
    const u32 first_read = shape.of_channel(channel, shape.image.group, 0) + c * shape.image.channel;
    const u32 first_gradient = shape.of_channel(channel, shape.result.group, shape.result.channel);

    Sums sums[taps_together][taps_together] = {};
    const int end = slice * per_slice + hf::min(per_slice, shape.pixels - slice * per_slice);
    HF_NO_UNROLL for (int at = slice * per_slice + threadIdx.x / across; at < end; at += THREADS / across) {
        const Pixel<false> pixel(shape, at);
        const Values gradients = hf::load<VECTOR>(result + (first_gradient + pixel.result));
        const Place plane = Place{pixel.sample.offset + first_read, true}.along<false>(depth, pixel.corner[0], z);
        Values values[taps_together][taps_together];
        Place places[taps_together][taps_together];
        HF_UNROLL for (int s = 0; s < taps_together; ++s) {
            const Place row = plane.along<false>(height, pixel.corner[1], y + s);
            HF_UNROLL for (int t = 0; t < taps_together; ++t) {
                places[s][t] = row.along<false>(width, pixel.corner[2], x + t);
                values[s][t] = fetch(image, places[s][t]);
            }
        }
        HF_UNROLL for (int s = 0; s < taps_together; ++s)
            HF_UNROLL for (int t = 0; t < taps_together; ++t) add_product(sums[s][t], gradients, values[s][t], places[s][t]);
    }
    float* own_partials = partials + hf::i64(slice) * shape.weights() + channel;
    HF_UNROLL for (int s = 0; s < taps_together; ++s) {
        add_lanes(sums[s], across);
        const u32 row = ((c * depth.taps + z) * height.taps + y + s) * width.taps;
        HF_UNROLL for (int t = 0; t < taps_together; ++t)
            if (int(threadIdx.x) < across && own == channel && y + s < height.taps && x + t < width.taps)
                hf::store(own_partials + (row + x + t) * shape.channels, sums[s][t]);
    }
}

// A block adds the slices of `across` weights.
HF_KERNEL(direct_dynamic_sum, THREADS, const float* __restrict__ partials, T* __restrict__ filter, Shape shape,
          int across, int slices) {
    const int weights = shape.weights();
    const SplitSum<THREADS, 1, 4> sum(blockIdx.x, THREADS / across);
    sum.run(partials + hf::min(sum.item, weights - 1), weights, slices, sum.item < weights,
            [&](auto total) { filter[shape.weight_offset(sum.item)] = hf::convert<T>(total[0]); });
}
