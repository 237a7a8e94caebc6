// Channels first: a channel is a set of contiguous planes, and all data tensors have the same strides.
// An item is one aligned vector of one plane. Planes may start and end inside vectors.

struct PlaneShape {
    Index channels, channel_stride, plane_stride, length, items, ragged;
    Length vectors;
};

// One block's slice of one channel. It is summed forwards and applied backwards, so the batch read last is still in
// registers, and those before it are the likeliest to be in a cache.
struct PlaneSlice {
    const Job& job;
    const PlaneShape& shape;
    Index channel, begin, end;
    int threads;
    Inputs<VECTOR> held[UNROLL];

    HF_DEVICE Index item(Index batch, int u) const { return begin + (batch * UNROLL + u) * threads + threadIdx.x; }
    HF_DEVICE Index batches() const { return hf::ceil_div<Index>(end - begin, threads * UNROLL); }

    HF_DEVICE Window<VECTOR> window(Index item) const {
        const Index plane = shape.vectors.divide(item);
        const Index start = plane * shape.plane_stride + channel * shape.channel_stride;
        return Window<VECTOR>::of_row(start, shape.length, item - plane * shape.vectors.value, shape.ragged);
    }

    template <bool Once>
    HF_DEVICE void load(Index batch) {
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const auto at = window(hf::min(item(batch, u), end - 1));
            held[u].load_if<Once>((item(batch, u) < end) & at.any(), job, at.offset, at.offset);
        }
    }

    // The sums of the slice, in every thread.
    HF_DEVICE Sums sum() {
        Sums sums{};
        Acc count = 0, pivot;
        if constexpr (MOMENTS) {
            const auto at = window(hf::min(item(0, 0), end - 1));
            pivot = hf::convert<Acc>(job.x[at.offset + (at.any() ? at.low : at.high - 1)]);
        } else {
            pivot = job.parameters.mean[channel];
        }
        HF_NO_UNROLL for (Index b = 0; b < batches(); ++b) {
            load<false>(b);
            Batch batch{};
            int added = 0;
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (item(b, u) >= end) continue;
                const auto at = window(item(b, u));
                const auto x = held[u].x.as<Acc>(), dy = held[u].dy.as<Acc>();
                if (at.full()) {
                    HF_UNROLL for (int e = 0; e < VECTOR; ++e) batch.add(x[e] - pivot, dy[e]);
                } else {
                    HF_UNROLL for (int e = 0; e < VECTOR; ++e)
                        if (at.has(e)) batch.add(x[e] - pivot, dy[e]);
                }
                added += hf::max(at.high - at.low, 0);
            }
            count += added;
            batch.join(sums, pivot, count);
        }
#if MOMENTS
        if (count == 0) sums = {};  // a mean of 0 lets an empty state merge exactly
#endif
        return merge_lanes(sums, threads, hf::lds<Sums>());
    }

    // The sums of the channel from those of its slices, in every thread. Each wave works them out for itself.
    HF_DEVICE Sums merge_partials(Index slices) const {
        Sums sums{};
        for (Index first = hf::lane(); first < slices; first += 4 * HF_WAVE) {
            Sums parts[4] = {};
            HF_UNROLL for (int i = 0; i < 4; ++i)
                if (first + i * HF_WAVE < slices) parts[i] = job.partials_in[channel * slices + first + i * HF_WAVE];
            HF_UNROLL for (int i = 0; i < 4; ++i) sums = merge(sums, parts[i]);
        }
        return merge_lanes(sums, HF_WAVE, hf::lds<Sums>());
    }

    // The last batch must be loaded.
    HF_DEVICE void apply(Sums sums) {
        const Line line = job.parameters.line(channel, sums, begin == 0 && threadIdx.x == 0);
        HF_NO_UNROLL for (Index b = batches() - 1; b >= 0; --b) {
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (item(b, u) >= end) continue;
                const auto at = window(item(b, u));
                auto values = held[u].x.as<Acc>();
                const auto dy = held[u].dy.as<Acc>();
                HF_UNROLL for (int e = 0; e < VECTOR; ++e) values[e] = line.at(values[e], dy[e]);
                const auto results = hf::convert<T>(values);
                if (at.full()) {
                    hf::store<stream_stores>(job.out + at.offset, results);
                } else {
                    HF_UNROLL for (int e = 0; e < VECTOR; ++e)
                        if (at.has(e)) job.out[at.offset + e] = results[e];
                }
            }
            if (b > 0) load<stream_loads>(b - 1);
        }
    }
};

HF_DEVICE PlaneSlice slice_of(const Job& job, const PlaneShape& shape, const Pass& pass, Index channel, Index slice) {
    const Index begin = SPLIT ? slice * pass.per_slice : 0;
    const Index end = SPLIT ? hf::min(begin + pass.per_slice, shape.items) : shape.items;
    return {job, shape, channel, begin, end, STATIC ? THREADS : int(blockDim.x)};
}

HF_DEVICE void normalise_planes(const Job& job, const PlaneShape& shape, const Pass& pass) {
    const bool second = SPLIT && pass.partials_in;
    const Index slices = SPLIT ? pass.slices : 1, tiles = shape.channels * slices;
    if (block_number() >= tiles) return;
    // The second launch starts where the first ended, on data that is still in L2.
    const Index tile = second ? tiles - 1 - block_number() : block_number();
    PlaneSlice slice = slice_of(job, shape, pass, tile / slices, tile % slices);
    if (second) slice.load<stream_loads>(slice.batches() - 1);
    const Sums sums = second ? slice.merge_partials(slices) : slice.sum();
    if (!SPLIT || pass.applies) slice.apply(sums);
    else if (threadIdx.x == 0) job.partials_out[tile] = sums;
}

// Both passes in one launch, the second `lag` slices behind the first, so that it reads from L2 instead of memory.
//
// Blocks draw tickets, which alternate between summing and applying. A block waits only for lower tickets, whose
// holders are already running and wait for nothing, so it cannot deadlock however few blocks fit the device.
// counters[0] is the next ticket, and counters[1 + c] how many slices of channel c are summed. All start at 0.
HF_DEVICE void pipeline_planes(const Job& job, const PlaneShape& shape, const Pass& pass, int* counters) {
    __shared__ int drawn;
    if (threadIdx.x == 0) drawn = atomicAdd(counters, 1);
    __syncthreads();
    const Index ticket = drawn, tiles = shape.channels * pass.slices, turn = ticket - pass.lag;
    if (ticket >= 2 * tiles) return;
    const bool draining = turn >= 2 * (tiles - pass.lag), applies = draining || (turn >= 0 && turn % 2);
    const Index tile = turn < 0 ? ticket : draining ? ticket - tiles : turn / 2 + (applies ? 0 : pass.lag);
    PlaneSlice slice = slice_of(job, shape, pass, tile / pass.slices, tile % pass.slices);
    int* summed = counters + 1 + slice.channel;
    if (applies) {
        const bool ready = threadIdx.x != 0 || atomicAdd(summed, 0) == pass.slices;
        slice.load<stream_loads>(slice.batches() - 1);
        if (threadIdx.x == 0) {
            while (!ready && atomicAdd(summed, 0) != pass.slices) {}
            __threadfence();
        }
        __syncthreads();
        slice.apply(slice.merge_partials(pass.slices));
    } else {
        const Sums sums = slice.sum();
        if (threadIdx.x == 0) {
            job.partials_out[tile] = sums;
            __threadfence();
            atomicAdd(summed, 1);
        }
    }
}
