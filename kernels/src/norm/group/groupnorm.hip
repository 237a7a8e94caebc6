// Group norm, forward and backward, on one LAYOUT.
//
// A dynamic program holds the kernels of every method, and a static one those of its METHOD. VECTOR elements move in one
// access, and each thread has UNROLL accesses per tensor in flight. The bits of STREAM mark the last reads, and the
// writes, as not worth caching.
#include "reduce/shape.h"
#include "reduce/merge.h"
#include "norm/sums.h"
#include "norm/slice.h"
#include "shape.h"
#include "job.h"
#include "block.h"

#define DIRECT 0
#define SPLIT 1
#define PIPELINED 2
#define HAS(method) (!STATIC || METHOD == method)

#if HAS(DIRECT)
// A block has its groups to itself, and reads them once if they fit its registers.
HF_DEVICE void normalise_groups(Block block) {
    auto& slice = block.slice;
    slice.load_to_sum<hf::Either<BACKWARD, Gradients, Moments>>(0);
    block.load_parameters();
    if (MOMENTS) block.merge_threads(block.sum_moments(), [&](int group, Moments sums) { block.keep_statistics(group, sums); });
    block.use_statistics();
#if BACKWARD
    if (MOMENTS && slice.batches() > 1) slice.load_to_sum<Moments>(0);
    block.merge_threads(block.sum_gradients(), [&](int group, Gradients sums) { block.totals()[group] = sums; });
    block.use_totals();
    slice.apply(block.lines);
    block.write_parameter_parts();
#else
    slice.apply(block.lines);
#endif
}

GROUPNORM_KERNEL(groupnorm_direct, if (block_number() < shape.tiles())
    normalise_groups(Block::of(job, shape, Tile::in_memory_order(shape, block_number()))))
#endif

HF_DEVICE void share_moments(Block& block) {
    block.slice.load_to_sum<Moments>(0);
    if (SHIFTED) block.load_parameters();
    block.write_partials(block.sum_moments(), block.job.moments);
}

// The last batch must be loaded.
HF_DEVICE void apply_partials(Block& block) {
    block.load_lines();
#if BACKWARD
    block.merge_partials(block.job.gradients, [&](int group, Gradients sums) { block.totals()[group] = sums; });
    block.use_totals();
#endif
    block.slice.apply(block.lines);
}

#if BACKWARD
HF_DEVICE void share_gradients(Block& block) {
    block.slice.load_to_sum<Gradients>(0);
    block.load_lines();
    block.write_partials(block.sum_gradients(), block.job.gradients);
    block.write_parameter_parts();
}

// dbias and dscale from their parts, `parameter_width` channels to a block.
HF_DEVICE void sum_parameter_parts(const Job& job, const Shape& shape) {
    const Index first = block_number() * shape.parameter_width, parts = shape.samples * shape.slices;
    if (first >= shape.channels) return;
    const auto term = [&](int channel, Index part) { return job.parameter_parts[(first + channel) * parts + part]; };
    merge_each<Gradients>(hf::min(shape.parameter_width, shape.channels - first), parts, term,
                          [&](int channel, Gradients sums) { job.write_parameters(first + channel, sums); });
}

GROUPNORM_KERNEL(groupnorm_parameters, sum_parameter_parts(job, shape))
#endif

#if HAS(SPLIT)
template <class Step>
HF_DEVICE void on_tile(const Job& job, const Shape& shape, Index number, Step step) {
    if (number < 0 || number >= shape.tiles()) return;
    Block block = Block::of(job, shape, Tile::in_memory_order(shape, number));
    step(block);
}

// An optional launch, of a block for each group, which spares every later block from merging many partial sums.
template <class State>
HF_DEVICE void merge_group(const Shape& shape, State* partials) {
    const Index group = block_number(), groups = shape.samples * shape.groups;
    if (group >= groups) return;
    merge_each<State>(1, shape.shares, [&](int, Index share) { return partials[group * shape.shares + share]; },
                      [&](int, State sums) { partials[groups * shape.shares + group] = sums; });
}

// The first blocks finish dbias and dscale. The rest start where the last launch ended, on data that is still in L2.
HF_DEVICE void apply_tiles(const Job& job, const Shape& shape) {
    Index number = block_number();
#if BACKWARD
    if (shape.samples * shape.slices > 1) number -= hf::ceil_div(shape.channels, shape.parameter_width);
    if (number < 0) return sum_parameter_parts(job, shape);
#endif
    on_tile(job, shape, shape.tiles() - 1 - number, [](Block& block) {
        block.slice.load_to_apply(block.slice.batches() - 1);
        apply_partials(block);
    });
}

#if MOMENTS
GROUPNORM_KERNEL(groupnorm_moments, on_tile(job, shape, block_number(), [](Block& block) { share_moments(block); }))
GROUPNORM_KERNEL(groupnorm_merge_moments, merge_group(shape, job.moments))
#endif
#if BACKWARD
GROUPNORM_KERNEL(groupnorm_gradients, on_tile(job, shape, block_number(), [](Block& block) { share_gradients(block); }))
GROUPNORM_KERNEL(groupnorm_merge_gradients, merge_group(shape, job.gradients))
#endif
GROUPNORM_KERNEL(groupnorm_apply, apply_tiles(job, shape))
#endif

#if HAS(PIPELINED) && LAYOUT != STRIDED && !(MOMENTS && BACKWARD)
#include "norm/pipeline.h"

HF_DEVICE void pipeline_tiles(const Job& job, const Shape& shape) {
    const Turn turn = draw_turn(job.counters, shape.tiles(), shape.lag);
    if (turn.tile >= shape.tiles()) return;
    Block block = Block::of(job, shape, Tile::in_band_order(shape, turn.tile));
    int* summed = job.counters + 1 + turn.tile / shape.shares;
    if (turn.applies) {
        await_sums(summed, shape.shares, [&] { block.slice.load_to_apply(block.slice.batches() - 1); });
        return apply_partials(block);
    }
#if BACKWARD
    share_gradients(block);
#else
    share_moments(block);
#endif
    if (threadIdx.x == 0) announce_sums(summed);
}

GROUPNORM_KERNEL(groupnorm_pipeline, pipeline_tiles(job, shape))
#endif
