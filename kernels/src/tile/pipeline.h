// The pipelines of a matrix product. A tile's stages of depth pass through STAGES buffers in LDS, and each is loaded
// while earlier ones are multiplied. A kernel gives `run_pipeline` its view of the product as two functions:
//
//     loader_of(number)     has that `tile`, its count of `stages`, start(stage, buffer) and finish(buffer)
//     compute(tile, run)    makes a `Product`, calls run(product, step), and writes the sums through `strips()`
//
// step(buffer, i) is one of a stage's `Steps`. With `Queued`, a stage still runs while the next one is queued.
//
// A block takes one tile, or its share of PERSISTENT_TILES, whose loads then overlap the stores of the tile before.
#include "platform/direct_copy.h"
#include "platform/lds_order.h"
#include "product.h"
#include "schedule.h"

constexpr int wave_m = TILE_M / WAVES_M, wave_n = TILE_N / WAVES_N, multiplying_waves = WAVES_M * WAVES_N;
constexpr int threads = (multiplying_waves + LOADING_WAVES) * HF_WAVE;
constexpr int loading_threads = LOADING_WAVES ? LOADING_WAVES * HF_WAVE : threads;

HF_DEVICE unsigned loading_thread() { return threadIdx.x - (threads - loading_threads); }
HF_DEVICE unsigned tile_count() { return PERSISTENT_TILES ? PERSISTENT_TILES : gridDim.x; }
HF_DEVICE T* strips() { return hf::sole_lds<T>() + STRIPS_AT; }
HF_DEVICE int own_m(int wave = hf::wave()) { return unsigned(wave) % WAVES_M * wave_m; }
HF_DEVICE int own_n(int wave = hf::wave()) { return unsigned(wave) / WAVES_M % WAVES_N * wave_n; }
HF_DEVICE int next_buffer(int buffer) { return buffer + 1 == STAGES ? 0 : buffer + 1; }

// Starts the loads that go ahead of a tile's main loop. They leave the last buffer to the strips.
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
    constexpr int early = Sums::reads_ahead;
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

template <int Steps, bool Queued, class Loader, class Sums, class Step>
HF_DEVICE void run_stages(Loader& loader, Sums& product, Step step) {
    if constexpr (hf::has_async_copy) run_async_stages<Steps, Queued>(loader, product, step);
    else run_register_stages<Steps>(loader, product, step);
}

// LOADING_WAVES waves only load, `ahead` stages before the others multiply and across the ends of tiles. Both kinds meet
// only at the block's barrier, which never waits for a wave that has ended, so no slip in their counts could hang a GPU.
template <int Steps, bool Queued, class LoaderOf, class Compute>
HF_DEVICE void run_with_loading_waves(LoaderOf loader_of, Compute compute) {
    constexpr int ahead = STAGES - 1 - Queued;
    int buffer = 0;
    if (own_wave() >= multiplying_waves) {
        for_each_tile(PERSISTENT_TILES, gridDim.x, [&](unsigned number) HF_INLINE {
            auto loader = loader_of(number);
            HF_NO_UNROLL for (int stage = 0; stage < loader.stages; ++stage, buffer = next_buffer(buffer)) {
                constexpr bool needs_buffer = hf::has_async_copy || DIRECT_LOADS;  // else the stage waits in registers
                if constexpr (!needs_buffer) loader.start(stage, buffer), hf::keep_order();
                if constexpr (DIRECT_LOADS) hf::wait_direct_copies<(ahead - 1) * decltype(loader)::copies>();
                hf::wait_copies<ahead - 1>();
                hf::sync_roles();
                if constexpr (needs_buffer) loader.start(stage, buffer);
                hf::commit_copies();
                loader.finish(buffer);
            }
        });
        if constexpr (DIRECT_LOADS) hf::wait_direct_copies<0>();
        hf::wait_copies<0>();
        HF_UNROLL for (int i = 0; i < ahead; ++i) hf::sync_roles();
        return;
    }
    HF_UNROLL for (int i = 0; i < ahead; ++i) hf::sync_roles();
    for_each_tile(PERSISTENT_TILES, gridDim.x, [&](unsigned number) HF_INLINE {
        const auto loader = loader_of(number);
        compute(loader.tile, [&](auto& product, auto step) HF_INLINE {
            const auto multiply_stage = [&](int first_step) HF_INLINE {
                const auto steps = [&]() HF_INLINE { HF_UNROLL for (int i = 0; i < Steps; ++i) step(buffer, i ? i : first_step); };
                hf::sync_roles();
                if constexpr (Queued) queue_batch(steps);
                else steps(), product.settle();
                buffer = next_buffer(buffer);
            };
            // With `early`, a stage's last step is multiplied during the next one's reads. Two sets of registers take the
            // steps in turns, so a pass of the loop has an even number of them.
            const int early = product.reads_ahead, together = 1 + early * (Steps % 2);
            if (loader.stages <= 0) return;
            if (early) multiply_stage(0);
            HF_NO_UNROLL for (int pass = 0; pass < (loader.stages - early) / together; ++pass)
                HF_UNROLL for (int i = 0; i < together; ++i) multiply_stage(early * (Steps + 1));
            if ((loader.stages - early) % together) multiply_stage(Steps + 1);
            if (early) step(buffer, Steps);
            if constexpr (Queued) product.settle();
        });
    });
}

template <int Steps, bool Queued, class LoaderOf, class Compute>
HF_DEVICE void run_pipeline(LoaderOf loader_of, Compute compute) {
    if constexpr (LOADING_WAVES) {
        run_with_loading_waves<Steps, Queued>(loader_of, compute);
    } else if constexpr (PERSISTENT_TILES) {
        unsigned number = blockIdx.x;
        auto loader = loader_of(number);
        start_first_stages(loader);
        HF_NO_UNROLL do {
            if (STAGES == 1) hf::sync_lds();  // the only buffer has held the strips
            compute(loader.tile, [&](auto& product, auto step) HF_INLINE {
                run_stages<Steps, Queued>(loader, product, step);
                number += gridDim.x;
                loader = loader_of(hf::min<unsigned>(number, PERSISTENT_TILES - 1));
                if (number < PERSISTENT_TILES) start_first_stages(loader);
            });
        } while (number < PERSISTENT_TILES);
    } else {
        auto loader = loader_of(blockIdx.x);
        compute(loader.tile, [&](auto& product, auto step) HF_INLINE {
            if (hf::has_async_copy || loader.stages > 0) start_first_stages(loader), run_stages<Steps, Queued>(loader, product, step);
        });
    }
}
