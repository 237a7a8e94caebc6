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
#include "tile/block_order.h"
#include "tile/pipeline.h"
#include "tile/write_sums.h"

// The image is read at pixel * step + origin + offset. Offsets are a shift in steps plus a residue.
struct Dimension { int pixels, positions, image_length, step, origin, residues, residue_step, phases, result_length; };
struct Strides { INDEX group, outer, channel, depth, height, width; };
struct Channels { int reduced, written; };

constexpr Dimension down{ROWS}, across{COLUMNS}, deep{DEPTHS};  // in depth, each tap is a residue
constexpr Strides image_strides{IMAGE_STRIDES}, filter_strides{FILTER_STRIDES}, result_strides{RESULT_STRIDES};
constexpr Channels merged{MERGED_CHANNELS}, original{CHANNELS};

constexpr int threads = WAVES_M * WAVES_N * HF_WAVE, wave_m = TILE_M / WAVES_M, wave_n = TILE_N / WAVES_N;
constexpr int granule_size = 16 / sizeof(T), step_granules = hf::matrix::depth_bytes / 16;
constexpr int granule_channels = granule_size / FOLD, stage_channels = GRANULES * granule_channels;
constexpr int chunks = (merged.reduced + stage_channels - 1) / stage_channels, stages = deep.residues * chunks;
constexpr int tiles_n = (merged.written + TILE_N - 1) / TILE_N;

using Weights = LdsTile<T, TILE_N, STEPS * step_granules * granule_size, false, step_granules * granule_size>;
using Sums = Product<T, down.phases * across.phases, wave_m / 16, wave_n / 16, false, Weights, WAVES_M, TF32, true>;

// A pixel or a position, by slice and by its row and column in the strip.
struct Point {
    int slice, row, column;

    HF_DEVICE Point(unsigned index, unsigned rows, unsigned columns)
        : slice(index / columns / rows), row(index / columns % rows), column(index % columns) {}
    HF_DEVICE int image() const { return unsigned(slice) / STRIPS / deep.pixels; }
    HF_DEVICE int depth() const { return unsigned(slice) / STRIPS % deep.pixels; }
    HF_DEVICE int whole_column() const { return unsigned(slice) % STRIPS * across.pixels + column; }
};

HF_DEVICE int position_of(int pixel) {
    const Point at(hf::min(pixel, PIXELS - 1), down.pixels, across.pixels);
    return (at.slice * down.positions + at.row) * across.positions + at.column;
}

// Where channels are contiguous, neighbouring threads copy a position's granules. Elsewhere a thread gathers them all.
template <bool Gathered>
struct PatchLoader {
    static constexpr int sharing = Gathered ? 1 : GRANULES, own_granules = GRANULES / sharing;
    static constexpr int items = down.residues * SPAN * across.residues * sharing, slots = (items + threads - 1) / threads;

    hf::Readable<T, BUFFERED> image;
    INDEX offsets[slots];
    unsigned exists[slots];  // bit j: folded column j is inside the image; bit FOLD + z: so is tap z in depth
    hf::Either<Gathered, hf::Gather<T, granule_size>, hf::Copy<T, granule_size>> copies[slots][own_granules];

    struct Item {
        unsigned granule, column_residue, position, row_residue;

        HF_DEVICE Item(int slot) {
            const unsigned item = slot * threads + threadIdx.x % threads, spot = item / sharing;
            granule = item % sharing;
            column_residue = spot % across.residues;
            position = down.residues == 1 ? spot / across.residues : spot / across.residues % SPAN;
            row_residue = down.residues == 1 ? 0 : spot / across.residues / SPAN;
        }

        HF_DEVICE T* in(T* patch, int more_granules) const {
            const unsigned plane = (granule + more_granules) * GRANULE_PITCH + column_residue * COLUMN_RESIDUE_PITCH;
            return patch + granule_size * (plane + row_residue * ROW_RESIDUE_PITCH + position);
        }
    };

    static HF_DEVICE bool has(int slot) { return (slot + 1) * threads <= items || slot * threads + threadIdx.x < items; }

    HF_DEVICE PatchLoader(const T* group, int first_position, int last_position) : image(hf::readable<BUFFERED>(group)) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const Item item(slot);
            const int position = first_position + item.position;
            const Point at(hf::min(position, last_position), down.positions, across.positions);
            const int d = at.depth() * deep.step + deep.origin;
            const int h = at.row * down.step + down.origin + item.row_residue * down.residue_step;
            const int w = at.whole_column() * across.step + across.origin + item.column_residue * across.residue_step;
            offsets[slot] = at.image() * image_strides.outer + d * image_strides.depth + h * image_strides.height +
                            w * image_strides.width + INDEX(item.granule * granule_size);
            unsigned bits = 0;
            HF_UNROLL for (int j = 0; j < FOLD; ++j) bits |= unsigned(unsigned(w + j * FOLD_STEP) < across.image_length) << j;
            HF_UNROLL for (int z = 0; z < deep.residues; ++z)
                bits |= unsigned(unsigned(d + z * deep.residue_step) < deep.image_length) << (FOLD + z);
            exists[slot] = has(slot) && position <= last_position && unsigned(h) < down.image_length ? bits : 0;
        }
    }

    HF_DEVICE void start(T* patch, unsigned stage) {
        const int z = stage / chunks, first_channel = stage % chunks * stage_channels;
        const INDEX shared = first_channel * image_strides.channel + z * deep.residue_step * image_strides.depth;
        // Only the last chunk can be short.
        const auto has_channel = [&](int channel) {
            return channel <= (merged.reduced - 1) % stage_channels || first_channel + channel < merged.reduced;
        };
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const unsigned columns = exists[slot] >> (FOLD + z) & 1 ? exists[slot] : 0;
            const auto from = image + (offsets[slot] + shared);
            if constexpr (Gathered) {
                HF_UNROLL for (int e = 0; e < granule_size * GRANULES; ++e) {
                    const int g = e / granule_size, j = e % granule_size / granule_channels;
                    const int channel = g * granule_channels + e % granule_channels;
                    copies[slot][g].start(e % granule_size, from + j * FOLD_STEP * image_strides.width,
                                          channel * image_strides.channel, (columns >> j & 1) && has_channel(channel));
                }
            } else if (BUFFERED || has(slot)) {
                const Item item(slot);
                copies[slot][0].start(item.in(patch, 0), from, (columns & 1) && has_channel(item.granule * granule_size));
            }
        }
    }

    HF_DEVICE void finish(T* patch) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot)
            HF_UNROLL for (int g = 0; g < own_granules; ++g) {
                if (BUFFERED && (slot + 1) * threads > items) copies[slot][g].arrive();
                if (has(slot)) copies[slot][g].finish(Item(slot).in(patch, g));
            }
    }
};

#if PAIRS
#include "patch_pairs.h"
using ImageLoader = PairLoader;
#else
using ImageLoader = PatchLoader<GATHERED>;
#endif

// `pack_weights` has laid each stage's tile out as LDS wants it.
struct WeightLoader {
    static constexpr int slots = (Weights::elements / granule_size + threads - 1) / threads;
    hf::Copy<T, granule_size> copies[slots];

    static HF_DEVICE int own(int slot) { return granule_size * (slot * threads + threadIdx.x % threads); }
    static HF_DEVICE bool has(int slot) { return own(slot) < Weights::elements; }

    HF_DEVICE void start(T* tile, hf::Readable<T, BUFFERED> from) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot)
            if (BUFFERED || has(slot)) copies[slot].start(tile + own(slot), from + own(slot), !BUFFERED || has(slot));
    }

    HF_DEVICE void finish(T* tile) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            if (BUFFERED && (slot + 1) * threads * granule_size > Weights::elements) copies[slot].arrive();
            if (has(slot)) copies[slot].finish(tile + own(slot));
        }
    }
};

// Where one of a step's granules of depth lies in the patch: its plane, and the shift of its tap.
HF_DEVICE int shift_of(int step, int granule) {
    constexpr int shifts[] = {SHIFTS};
    return shifts[step * step_granules + granule];
}

// The same, less that of the step's first granule, for a `granule` that differs between lanes. Most steps have the
// same distances, and so share this value.
HF_DEVICE int further_shift(int step, unsigned granule) {
    const int gap = shift_of(step, 1) - shift_of(step, 0);
    int shift = granule * gap;
    HF_UNROLL for (int g = 2; g < step_granules; ++g) shift += granule >= g ? shift_of(step, g) - shift_of(step, g - 1) - gap : 0;
    return shift;
}

HF_MATRIX_KERNEL(patch, threads, RESIDENT, const T* __restrict__ image, const T* __restrict__ packed, T* __restrict__ result
                 EPILOGUE_PARAMETERS) {
    const unsigned tile = tile_of_block<DIES>(blockIdx.x, gridDim.x);
    const int column_tile = tile % (GROUPS * tiles_n), first_pixel = tile / (GROUPS * tiles_n) * TILE_M;
    const int group = column_tile / tiles_n, first_position = position_of(first_pixel);
    const int own_m = hf::wave() % WAVES_M * wave_m, own_n = hf::wave() / WAVES_M % WAVES_N * wave_n;
    ImageLoader load_patch(image + group * image_strides.group, first_position, position_of(first_pixel + TILE_M - 1) + REACH);
    WeightLoader load_weights;

    int own_positions[Sums::rows];
    HF_UNROLL for (int row = 0; row < Sums::rows; ++row)
        own_positions[row] = position_of(first_pixel + own_m + row * 16 + Sums::Op::own_line()) - first_position;

    const auto weights = [](int buffer) { return hf::lds<T>() + buffer * BUFFER_ELEMENTS; };
    const auto planes = [&](int buffer) { return weights(buffer) + Weights::elements; };
    const int first_channel = column_tile % tiles_n * TILE_N;
    const auto writer = [&](int phase) {
        const auto pixel_spot = [=](unsigned i) {
            const int pixel = first_pixel + own_m + i / across.phases;
            const Point at(pixel, down.pixels, across.pixels);
            const int h = at.row * down.phases + phase, w = at.whole_column() * across.phases + i % across.phases;
            const INDEX offset = at.image() * result_strides.outer + at.depth() * result_strides.depth +
                                 h * result_strides.height + w * result_strides.width;
            return Spot<INDEX>{offset, pixel < PIXELS && h < down.result_length && w < across.result_length};
        };
        const auto channel_spot = [channel = first_channel + own_n](int j) {
            return Spot<INDEX>{(channel + j) * result_strides.channel, merged.written % TILE_N == 0 || channel + j < merged.written};
        };
        return sums_writer<Sums, OUT_ALONG_PIXELS, OUT_WIDTH, across.phases>(pixel_spot, channel_spot);
    };
    const Epilogue epilogue = GIVEN_EPILOGUE.from(group * merged.written, group * result_strides.group);
    epilogue.from(first_channel, 0).prefetch_terms(hf::min(TILE_N, merged.written - first_channel));
    HF_UNROLL for (int phase = 0; phase < down.phases; ++phase) writer(phase).prefetch(epilogue);

    Sums product;
    run_pipeline<STAGES, STEPS>(
        product, stages,
        [&](int stage, int buffer) {
            load_patch.start(planes(buffer), stage);
            load_weights.start(weights(buffer),
                               hf::readable<BUFFERED>(packed) + INDEX(column_tile * stages + stage) * Weights::elements);
        },
        [&](int buffer) {
            load_patch.finish(planes(buffer));
            load_weights.finish(weights(buffer));
        },
        [&](int buffer, int step) {
            const auto layer = [](int i) {
                constexpr int layers[] = {LAYERS};
                return layers[i];
            };
            const auto at = [&](int i, int row, int, unsigned k) {
                return planes(buffer) + int(granule_size * (own_positions[row] + further_shift(i, k / granule_size)) + k % granule_size) +
                       granule_size * shift_of(i, 0);
            };
            product.step<STEPS>(step, layer, at, weights(buffer), own_n);
        });

    HF_UNROLL for (int phase = 0; phase < down.phases; ++phase)
        writer(phase).write(product, phase * across.phases, result + group * result_strides.group, epilogue,
                            first_channel + own_n, merged.written);
}

// Each granule's filter row, first filter column and granule of channels. The row is -1 in a granule of padding.
__device__ const short granule_taps[] = {GRANULE_TAPS};

HF_KERNEL(pack_weights, 256, const T* __restrict__ filter, T* __restrict__ packed) {
    constexpr int granules = STEPS * step_granules;
    const unsigned index = blockIdx.x * 256 + threadIdx.x, granule = index % granules, line = index / granules % TILE_N;
    const unsigned tile = index / (granules * TILE_N), stage = tile % stages, column_tile = tile / stages;
    if (column_tile >= GROUPS * tiles_n) return;
    const int written = column_tile % tiles_n * TILE_N + line, member = written / original.written;
    const int y = granule_taps[3 * granule], first_x = granule_taps[3 * granule + 1];
    const int first_channel = stage % chunks * stage_channels + granule_taps[3 * granule + 2] * granule_channels;
    const T* from = filter + ((column_tile / tiles_n * (merged.written / original.written) + member) * filter_strides.group +
                              written % original.written * filter_strides.outer + stage / chunks * filter_strides.depth);
    hf::Vec<T, granule_size> values;
    HF_UNROLL for (int e = 0; e < granule_size; ++e) {
        const int x = first_x + e / granule_channels * FOLD_DIRECTION;
        const int channel = first_channel + e % granule_channels - member * original.reduced;
        const bool wanted = y >= 0 && written < merged.written && unsigned(x) < FILTER_WIDTH && unsigned(channel) < original.reduced;
        values[e] = hf::load_if<1>(wanted, from + (channel * filter_strides.channel + y * filter_strides.height + x * filter_strides.width))[0];
    }
    hf::store(packed + INDEX(tile) * Weights::elements + Weights::index(line, granule_size * granule), values);
}
