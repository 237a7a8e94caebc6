// Channels first: a channel is a set of contiguous planes, and all data tensors have the same strides.
// An item is one aligned vector of one plane. Planes may start and end inside vectors. A block has one channel.

struct PlaneShape {
    Index channels, channel_stride, plane_stride, length, items, ragged;
    Length vectors;
};

struct PlaneWalk {
    static constexpr int channels = 1, elements = VECTOR;
    const PlaneShape& shape;
    Index channel;

    HF_DEVICE Place<VECTOR> at(Index item) const {
        const Index plane = shape.vectors.divide(item), vector = item - plane * shape.vectors.value;
        const Index start = plane * shape.plane_stride + channel * shape.channel_stride;
        return Place<VECTOR>::of(Window<VECTOR>::of_row(start, shape.length, vector, shape.ragged));
    }
};

template <bool GateOnce>
struct PlaneBlock {
    const Job& job;
    Index channel;
    Slice<PlaneWalk, GateOnce> slice;

    HF_DEVICE static PlaneBlock of(const Job& job, const PlaneShape& shape, const Pass& pass, Index tile) {
        const Index slices = SPLIT ? pass.slices : 1, channel = tile / slices, begin = tile % slices * pass.per_slice;
        const Index end = SPLIT ? hf::min(begin + pass.per_slice, shape.items) : shape.items;
        return {job, channel, {job.data, {shape, channel}, begin, end, int(threadIdx.x), block_threads(), true}};
    }

    // The sums of the slice, in every thread. If the block `applies` them itself, that finds its last batch loaded.
    HF_DEVICE Sums sum(bool applies) {
        slice.template load_to_sum<Sums>(0);
        const Line lines[1] = {job.parameters.line_to_sum(channel)};
        const Sums own = slice.template sum<Sums>(lines).at[0];
        if (applies) slice.template load_to_apply<true>(slice.batches() - 1);
        return merge_lanes(own, slice.lanes, hf::lds<Sums>());
    }

    // The sums of the channel from those of its slices, in every thread. Each wave works them out for itself.
    HF_DEVICE Sums merge_partials(Index slices) const {
        const auto partial = [&](Index i) { return job.partials_in[channel * slices + i]; };
        return merge_lanes(merge_terms<Sums>(hf::lane(), slices, HF_WAVE, partial), HF_WAVE, hf::lds<Sums>());
    }

    HF_DEVICE void apply(Sums sums) {
        const Line lines[1] = {job.parameters.line(channel, sums, slice.begin == 0 && threadIdx.x == 0)};
        slice.apply(lines);
    }
};

HF_DEVICE void normalise_planes(const Job& job, const PlaneShape& shape, const Pass& pass) {
    const bool second = SPLIT && pass.partials_in, applies = !SPLIT || pass.applies;
    const Index slices = SPLIT ? pass.slices : 1, tiles = shape.channels * slices;
    if (block_number() >= tiles) return;
    // The second launch starts where the first ended, on data that is still in L2.
    const Index tile = second ? tiles - 1 - block_number() : block_number();
    auto block = PlaneBlock<true>::of(job, shape, pass, tile);
    if (second) block.slice.load_to_apply(block.slice.batches() - 1);
    const Sums sums = second ? block.merge_partials(slices) : block.sum(applies);
    if (applies) block.apply(sums);
    else if (threadIdx.x == 0) job.partials_out[tile] = sums;
}

#if PIPELINED
#include "norm/pipeline.h"

HF_DEVICE void pipeline_planes(const Job& job, const PlaneShape& shape, const Pass& pass, int* counters) {
    const Index tiles = shape.channels * pass.slices;
    const Turn turn = draw_turn(counters, tiles, pass.lag);
    if (turn.tile >= tiles) return;
    auto block = PlaneBlock<false>::of(job, shape, pass, turn.tile);
    int* summed = counters + 1 + block.channel;
    if (turn.applies) {
        await_sums(summed, pass.slices, [&] { block.slice.load_to_apply(block.slice.batches() - 1); });
        block.apply(block.merge_partials(pass.slices));
    } else {
        const Sums sums = block.sum(false);
        if (threadIdx.x == 0) {
            job.partials_out[turn.tile] = sums;
            announce_sums(summed);
        }
    }
}
#endif
