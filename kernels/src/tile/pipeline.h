// The pipelines of a matrix product. A tile's stages of depth pass through STAGES buffers in LDS, and each is loaded
// while earlier ones are multiplied. A kernel gives `run_pipeline` its view of the product as two functions:
//
//     loader_of(number)     has that `tile`, its count of `stages`, start(stage, buffer) and finish(buffer)
//     compute(tile, run)    makes a `Product`, calls run(product, step), and writes the sums through `strips()`
//
// step(buffer, i) is one of a stage's `Steps`. With `Queued`, a stage still runs while the next one is queued.
#include "platform/lds_order.h"
#include "product.h"
#include "schedule.h"

constexpr int wave_m = TILE_M / WAVES_M, wave_n = TILE_N / WAVES_N;
constexpr int threads = WAVES_M * WAVES_N * HF_WAVE, loading_threads = threads;

HF_DEVICE unsigned loading_thread() { return threadIdx.x - (threads - loading_threads); }
HF_DEVICE unsigned tile_count() { return gridDim.x; }
HF_DEVICE T* strips() { return hf::sole_lds<T>(); }
HF_DEVICE int next_buffer(int buffer) { return buffer + 1 == STAGES ? 0 : buffer + 1; }

// Starts the loads that go ahead of a tile's main loop.
template <class Loader>
HF_DEVICE void start_first_stages(Loader& loader) {
    if constexpr (!hf::has_async_copy) return loader.start(0, 0);
    HF_NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) {
        if (stage < loader.stages) loader.start(stage, stage), loader.finish(stage);
        hf::commit_copies();
    }
}

template <int Steps, bool Queued, class Loader, class Sums, class Step>
HF_DEVICE void run_async_stages(Loader& loader, Sums& product, Step step) {
    int reading = 0, writing = STAGES - 1;
    HF_NO_UNROLL for (int stage = 0; stage < loader.stages; ++stage) {
        const bool more = stage + STAGES - 1 < loader.stages;
        hf::wait_copies<STAGES - 2>();
        __syncthreads();
        // The first step goes ahead of the loads, so that the matrix cores work while addresses are computed.
        if constexpr (Queued) queue_batch([&] { HF_UNROLL for (int i = 0; i < Steps; ++i) step(reading, i); }), __syncthreads();
        else step(reading, 0);
        if (more) loader.start(stage + STAGES - 1, writing);
        hf::commit_copies();
        HF_UNROLL for (int i = 1; i < Steps * !Queued; ++i) step(reading, i);
        if (more) loader.finish(writing);
        if constexpr (!Queued) product.settle();
        writing = reading;
        reading = next_buffer(reading);
    }
    if constexpr (Queued) product.settle();
    __syncthreads();
}

// Without asynchronous copies the next stage waits in registers, so one buffer is enough, at the cost of a barrier.
//
// The last stage is outside the loop. If a pass could skip its loads or its stores, the compiler would have to wait
// for the holding registers in the middle of the next loads.
template <int Steps, class Loader, class Sums, class Step>
HF_DEVICE void run_register_stages(Loader& loader, Sums& product, Step step) {
    // A first step that only reads goes ahead of the loads, whose addresses are computed while it waits.
    constexpr int early = Sums::Op::reads_ahead;
    loader.finish(0);
    int reading = 0;
    HF_NO_UNROLL for (int stage = 1; stage < loader.stages; ++stage) {
        const int writing = STAGES - 1 - reading;
        hf::sync_lds();
        if constexpr (early) step(reading, 0);
        loader.start(stage, writing);
        hf::keep_order();
        HF_UNROLL for (int i = early; i < Steps + early; ++i) step(reading, i);
        product.settle();
        if constexpr (STAGES == 1) hf::sync_lds();
        loader.finish(writing);
        reading = writing;
    }
    hf::sync_lds();
    HF_UNROLL for (int i = 0; i < Steps + early; ++i) step(reading, i);
    product.settle();
    hf::sync_lds();
}

template <int Steps, bool Queued, class LoaderOf, class Compute>
HF_DEVICE void run_pipeline(LoaderOf loader_of, Compute compute) {
    auto loader = loader_of(blockIdx.x);
    compute(loader.tile, [&](auto& product, auto step) {
        if (!hf::has_async_copy && loader.stages <= 0) return;
        start_first_stages(loader);
        if constexpr (hf::has_async_copy) run_async_stages<Steps, Queued>(loader, product, step);
        else run_register_stages<Steps>(loader, product, step);
    });
}
