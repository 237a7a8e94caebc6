// Forward and backward data on the matrix cores, with the image loaded into LDS once for all of a filter's taps.
//
// A block takes TILE_M consecutive pixels, counted along rows of a strip, then down the strip, then over slices
// (image, depth, strip). The input that they need is one range of *positions*, counted the same way over strips with
// their halo, so a tap is a constant shift. LDS holds that range in planes of 16-byte granules: one plane for each
// granule of channels and, with a stride, for each residue of the row and the column. Whatever the tensor's layout,
// the channels end up innermost. A stage is GRANULES granules of channels at one tap in depth.
//
// Small groups are merged into one with a block-diagonal filter. With few channels, a granule holds FOLD neighbouring
// columns. Backward data with a stride keeps one layer of sums for each phase (result coordinate mod stride).
// solvers/conv/patch/layout.py works out the tables.
#include "patch_guard.h"

HF_DEVICE Tile tile_of(unsigned block) {
    const unsigned number = tile_of_block<DIES>(block, tile_count());
    return {int(number / (GROUPS * tiles_n) * TILE_M), int(number % (GROUPS * tiles_n))};
}

HF_DEVICE T* weights_in(int buffer) { return hf::sole_lds<T>() + buffer * BUFFER_ELEMENTS; }
HF_DEVICE T* patch_in(int buffer) { return weights_in(buffer) + Weights::elements; }

struct Loader {
    static constexpr int stages = stage_count;
    Tile tile;
    Epilogue epilogue;
    const T* packed;
    ImageLoader patch;
    WeightLoader weights;

    HF_DEVICE Loader(unsigned block, const Arguments& given)
        : tile(tile_of(block)), epilogue(tile.epilogue(given)), packed(given.packed), patch(tile.loader(given)) {}

    HF_DEVICE void start(int stage, int buffer) {
        patch.start(patch_in(buffer), stage);
        weights.start(weights_in(buffer),
                      hf::readable<BUFFERED>(packed) + INDEX(tile.column_tile * stage_count + stage) * Weights::elements);
        if (stage == stages - 1) tile.prefetch_residual(epilogue);
    }

    HF_DEVICE void finish(int buffer) const { patch.finish(patch_in(buffer)), weights.finish(weights_in(buffer)); }
};

// A product of one stage has no loop in which to hide its loads. So a weight-stationary block keeps the weights for every
// STATIONARY_BLOCKS-th tile of pixels, and loads the next patch meanwhile. LDS holds the weights, two patches, the
// epilogue's terms and the writer's strips.
HF_DEVICE void run_weight_stationary(const Arguments& given) {
    Loader first(blockIdx.x, given);
    const auto planes = [](int buffer) { return patch_in(0) + buffer * (BUFFER_ELEMENTS - Weights::elements); };
    float* terms = reinterpret_cast<float*>(planes(2));
    first.start(0, 0);
    hf::commit_copies();
    first.finish(0);
    Tile tile = first.tile;
    const Epilogue epilogue = first.epilogue.in_lds(terms, tile.first_channel(), tile.channels(), TILE_N);
    SpoiltPixels spoilt;
    HF_NO_UNROLL for (int reading = 0; tile.first_pixel < PIXELS; reading ^= 1) {
        const Tile next{tile.first_pixel + STATIONARY_BLOCKS * TILE_M, tile.column_tile};
        ImageLoader load_patch = next.loader(given);
        const auto positions = tile.own_positions();
        hf::wait_copies<0>();
        hf::sync_lds();
        TileOutput output(tile, epilogue);
        load_patch.start(planes(reading ^ 1), 0);
        hf::commit_copies();
        hf::keep_order();
        Sums product;
        HF_UNROLL for (int step = 0; step < STEPS + Sums::Op::reads_ahead; ++step)
            multiply(product, step, planes(reading), positions, hf::sole_lds<T>());
        product.settle();
        spoilt.look_at(tile, product);
        output.write(product, reinterpret_cast<T*>(terms + 2 * TILE_N), given);
        load_patch.finish(planes(reading ^ 1));
        tile = next;
    }
    hf::wait_copies<0>();
    spoilt.mend(tile, given);
}

HF_MATRIX_KERNEL(patch, threads, RESIDENT, const T* __restrict__ image, const T* __restrict__ packed, T* __restrict__ result,
                 const T* __restrict__ filter PROLOGUE_PARAMETERS EPILOGUE_PARAMETERS STATISTICS_PARAMETERS) {
    hf::claim_lds();
    const auto x_steps = LoadSteps::start(GIVEN_PROLOGUE, merged.reduced, GROUPS * merged.reduced);
    const Arguments given{image, packed, filter, result, x_steps, GIVEN_EPILOGUE, GIVEN_PARTIALS};
    if constexpr (STATIONARY_BLOCKS) return run_weight_stationary(given);
    const auto loader_of = [&](unsigned block) HF_INLINE { return Loader(block, given); };
    run_pipeline<STEPS, false>(loader_of, [&](const Tile tile, auto run) HF_INLINE {
        const Epilogue epilogue = tile.epilogue(given);
        const auto positions = tile.own_positions();
        TileOutput output(tile, epilogue);
        epilogue.from(tile.first_channel(), 0).prefetch_terms(tile.channels());
        Sums product;
        run(product, [&](int buffer, int step) { multiply(product, step, patch_in(buffer), positions, weights_in(buffer)); });
        SpoiltPixels spoilt;
        spoilt.look_at(tile, product);
        output.write(product, strips(), given);
        spoilt.mend(tile, given);
    });
}

// Each granule's filter row, first filter column and granule of channels. The row is -1 in a granule of padding.
__device__ const short granule_taps[] = {GRANULE_TAPS};

HF_KERNEL(pack_weights, 256, const T* __restrict__ filter, T* __restrict__ packed) {
    constexpr int granules = STEPS * step_granules;
    const unsigned index = blockIdx.x * 256 + threadIdx.x, granule = index % granules, n = index / granules % TILE_N;
    const unsigned tile = index / (granules * TILE_N), stage = tile % stage_count, column_tile = tile / stage_count;
    if (column_tile >= GROUPS * tiles_n) return;
    const int written = column_tile % tiles_n * tile_channels + channel_of_column(n), member = written / original.written;
    const int y = granule_taps[3 * granule], first_x = granule_taps[3 * granule + 1];
    const int first_channel = stage % chunks * stage_channels + granule_taps[3 * granule + 2] * granule_channels;
    const T* from = filter + ((column_tile / tiles_n * (merged.written / original.written) + member) * filter_strides.group +
                              (written % original.written + half_of_column(n) * original.written) * filter_strides.outer +
                              stage / chunks * filter_strides.depth);
    hf::Vec<T, granule_size> values;
    HF_UNROLL for (int e = 0; e < granule_size; ++e) {
        const int x = first_x + folded(e).column * FOLD_DIRECTION;
        const int channel = first_channel + folded(e).channel - member * original.reduced;
        const bool wanted = y >= 0 && written < merged.written && unsigned(x) < FILTER_WIDTH && unsigned(channel) < original.reduced;
        values[e] = hf::load_if<1>(wanted, from + (channel * filter_strides.channel + y * filter_strides.height + x * filter_strides.width))[0];
    }
    hf::store(Weights::at(packed + INDEX(tile) * Weights::elements, n, granule_size * granule), values);
}
