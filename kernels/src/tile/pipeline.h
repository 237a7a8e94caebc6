// The main loop of a matrix product: `count` stages pass through `Stages` buffers in LDS, and each is loaded while
// earlier ones are multiplied. Afterwards LDS is free for other uses.
//
// start(stage, buffer) and finish(buffer) move a stage's operands (see platform/async_copy.h), and step(buffer, i)
// calls `Product::step` on a buffer. With `Queued` it calls `queue_step`, and one stage's steps still run while the
// next stage's are queued.
#include "platform/lds_order.h"
#include "product.h"

template <int Stages, int Steps, bool Queued, class Sums, class Start, class Finish, class Step>
HF_DEVICE void run_async_pipeline(Sums& product, int count, Start start, Finish finish, Step step) {
    HF_NO_UNROLL for (int stage = 0; stage < Stages - 1; ++stage) {
        if (stage < count) start(stage, stage), finish(stage);
        hf::commit_copies();
    }
    int reading = 0, writing = Stages - 1;
    HF_NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        const bool more = stage + Stages - 1 < count;
        hf::wait_copies<Stages - 2>();
        __syncthreads();
        if constexpr (Queued) {
            hf::matrix::open_group_batch();
            HF_UNROLL for (int i = 0; i < Steps; ++i) step(reading, i);
            hf::matrix::close_group_batch();
            hf::matrix::wait_group_batches<1>();
            __syncthreads();
            if (more) start(stage + Stages - 1, writing);
            hf::commit_copies();
            if (more) finish(writing);
        } else {
            // The first step goes ahead of the loads, so that the matrix cores work while addresses are computed.
            step(reading, 0);
            if (more) start(stage + Stages - 1, writing);
            hf::commit_copies();
            HF_UNROLL for (int i = 1; i < Steps; ++i) step(reading, i);
            if constexpr (!Sums::grouped) product.settle();
            if (more) finish(writing);
            if constexpr (Sums::grouped) product.settle();
        }
        writing = reading;
        reading = reading + 1 == Stages ? 0 : reading + 1;
    }
    if constexpr (Queued) product.settle();
    __syncthreads();
}

// Without asynchronous copies the next stage waits in registers, so one buffer is enough, at the cost of a barrier.
//
// The last stage is outside the loop. If a pass could skip its loads or its stores, the compiler would have to wait
// for the holding registers in the middle of the next loads.
template <int Stages, int Steps, class Sums, class Start, class Finish, class Step>
HF_DEVICE void run_register_pipeline(Sums& product, int count, Start start, Finish finish, Step step) {
    static_assert(Stages <= 2, "only one stage can be on its way");
    // A first step that only reads goes ahead of the loads, whose addresses are computed while it waits.
    constexpr int early = Sums::Op::reads_ahead;
    if (count <= 0) return;
    start(0, 0);
    finish(0);
    int reading = 0;
    HF_NO_UNROLL for (int stage = 1; stage < count; ++stage) {
        const int writing = Stages - 1 - reading;
        hf::sync_lds();
        if constexpr (early) step(reading, 0);
        start(stage, writing);
        hf::keep_order();
        HF_UNROLL for (int i = early; i < Steps + early; ++i) step(reading, i);
        product.settle();
        if constexpr (Stages == 1) hf::sync_lds();
        finish(writing);
        reading = writing;
    }
    hf::sync_lds();
    HF_UNROLL for (int i = 0; i < Steps + early; ++i) step(reading, i);
    product.settle();
    hf::sync_lds();
}

template <int Stages, int Steps, bool Queued = false, class Sums, class Start, class Finish, class Step>
HF_DEVICE void run_pipeline(Sums& product, int count, Start start, Finish finish, Step step) {
    if constexpr (hf::has_async_copy) run_async_pipeline<Stages, Steps, Queued>(product, count, start, finish, step);
    else run_register_pipeline<Stages, Steps>(product, count, start, finish, step);
}
