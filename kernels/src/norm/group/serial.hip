// Any group norm in one launch with no workspace, one element at a time.
//
// A block takes one group of one sample, a channel after another. In the backward direction there is one more block for
// each group, which sums its dbias and dscale over all the samples.
#include "reduce/shape.h"
#include "reduce/merge.h"
#include "norm/sums.h"
#include "norm/slice.h"
#include "shape.h"
#include "job.h"

struct Group {
    const Job& job;
    const Shape& shape;
    Index sample, group;

    HF_DEVICE Index channel(Index c) const { return group * shape.group_channels.value + c; }

    HF_DEVICE Line affine(Index c) const { return job.affine(shape, sample, channel(c)); }

    HF_DEVICE Slice<Walk> slice(Index c) const {
        return {job.data, {shape, shape.start(sample, channel(c))}, 0, shape.items, int(threadIdx.x), block_threads(), true};
    }

    template <class State>
    HF_DEVICE State sum(Index c, const Line& line) const {
        const Line lines[1] = {line};
        auto items = slice(c);
        items.template load_to_sum<State>(0);
        return items.template sum<State>(lines).at[0];
    }

    // The whole block's sums, in every thread.
    template <class State>
    HF_DEVICE static State total(State own) {
        __syncthreads();
        return merge_lanes(own, block_threads(), hf::lds<State>());
    }

    HF_DEVICE Statistics statistics() const {
        const Index number = sample * shape.groups + group;
        if (!MOMENTS) return job.given_statistics(number);
        Moments own{};
        for (Index c = 0; c < shape.group_channels.value; ++c) own = merge(own, sum<Moments>(c, SHIFTED ? affine(c) : Line{}));
        return job.statistics(shape, number, total(own), threadIdx.x == 0);
    }

    HF_DEVICE Line line(Index c, Statistics statistics) const {
        Line found = affine(c);
        normalise(found, statistics);
        return found;
    }

    HF_DEVICE void apply() const {
        const Statistics found = statistics();
#if BACKWARD
        Gradients own{};
        for (Index c = 0; c < shape.group_channels.value; ++c)
            own = merge(own, weighted(sum<Gradients>(c, line(c, found)), line(c, found)));
        const Gradients sums = total(own);
#endif
        for (Index c = 0; c < shape.group_channels.value; ++c) {
            Line lines[1] = {line(c, found)};
#if BACKWARD
            differentiate(lines[0], shape, sums, found.inverse);
#endif
            auto items = slice(c);
            items.load_to_apply(items.batches() - 1);
            items.apply(lines);
        }
    }
};

#if BACKWARD
// Each thread keeps the sums of one channel, so the group is taken a block's worth of channels at a time.
HF_DEVICE void sum_parameters(const Job& job, const Shape& shape, Index number) {
    for (Index first = 0; first < shape.group_channels.value; first += block_threads()) {
        const int count = hf::min<Index>(shape.group_channels.value - first, block_threads());
        Gradients kept{};
        Group group{job, shape, 0, number};
        for (; group.sample < shape.samples; ++group.sample) {
            const Statistics found = group.statistics();
            for (int c = 0; c < count; ++c) {
                const Gradients sums = Group::total(group.sum<Gradients>(first + c, group.line(first + c, found)));
                if (c == threadIdx.x) kept = merge(kept, {sums.dy, sums.products * found.inverse});
            }
        }
        if (threadIdx.x < count) job.write_parameters(group.channel(first + threadIdx.x), kept);
    }
}
#endif

HF_DEVICE void normalise_serially(const Job& job, const Shape& shape) {
    const Index sample = block_number() / shape.groups, group = block_number() % shape.groups;
    if (sample < shape.samples) Group{job, shape, sample, group}.apply();
#if BACKWARD
    if (sample == shape.samples) sum_parameters(job, shape, group);
#endif
}

GROUPNORM_KERNEL(groupnorm_serial, normalise_serially(job, shape))
