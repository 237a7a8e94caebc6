// Forward and backward data with channels last, as a view for tile/tma.h.
//
// A tile is PANELS x 64 of the result's channels, the product's M, by a box of pixels, its columns. A block is persistent.
// Its two groups take different channels of one box or, with ALTERNATE, take tiles in turns, so that one stores while
// the other multiplies.
//
// Pixels have four axes, the batch among them. A *patch* is a box of the image that is longer on the last axis, so that
// several taps along it are the same rows of LDS, shifted. Backward data with a stride has a tile for each phase (result
// coordinate mod stride). solvers/conv/tma/pixels.py works out the tables.
//
// PLANES is a 1x1 filter with channels first (solvers/conv/tma/planes.py), where the tensors change roles. The "groups" all
// have the same "image", and the "pixels" are the PLANE_COUNT channels that are written.
//
// With a gated activation, a group's two panels are the same channels of the two halves, and it writes one.
#include "tile/tma.h"
#include "steps/in_boxes.h"

constexpr int most_phases = 4;

// In each phase, tap j reads the image at pixel * image_step + origin + j * tap_step, and the filter at
// first_tap + j * filter_step.
struct Taps { int count, origin, first_tap; };
struct Axis { int tiles, image_step, tap_step, filter_step, phases; Taps taps[most_phases]; };

constexpr int tile_channels = (ALTERNATE ? 1 : multiplying_groups) * PANELS * panel_width, panel_bytes = panel_width * row_bytes;
constexpr int channel_tiles = (WRITTEN + tile_channels - 1) / tile_channels, chunks = (REDUCED + panel_width - 1) / panel_width;
constexpr int weight_bytes = tile_channels * row_bytes;
constexpr int weights_at = PATCHES * PATCH_BYTES, slots_at = weights_at + WEIGHT_BUFFERS * weight_bytes;
constexpr int step_inputs = WITH_RESIDUAL + WITH_MASK + WITH_NORM_INPUT;
using Writer = TmaWriter<SLOTS, slots_at, BOX_ROWS * row_bytes, step_inputs>;
constexpr int barriers_at = slots_at + multiplying_groups * SLOTS * Writer::slot_bytes, halves = 1 + fused::has_glu;

struct Barriers {
    Ring<PATCHES> patches;
    Ring<WEIGHT_BUFFERS> weights;
    Barrier turns[multiplying_groups], inputs[multiplying_groups][SLOTS];
};

HF_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(hf::lds<hf::u8>() + barriers_at); }
HF_DEVICE hf::u8* patch_buffer(unsigned number) { return hf::lds<hf::u8>() + number % PATCHES * PATCH_BYTES; }
HF_DEVICE hf::u8* weight_buffer(unsigned number) { return hf::lds<hf::u8>() + weights_at + number % WEIGHT_BUFFERS * weight_bytes; }

// Tiles that read the same part of the image come together, to meet in L2.
struct Tile : fused::BoxPlace {
    int channel, group;
    Taps taps[4];

    HF_DEVICE Tile(unsigned number) {
        constexpr Axis axes[4] = {AXES};
        constexpr unsigned phases = axes[0].phases * axes[1].phases * axes[2].phases * axes[3].phases;
        // With PLANES the filter is the larger input, so tiles that read the same part of that come together.
        if (PLANES) number = number / axes[3].tiles + number % axes[3].tiles * (channel_tiles * GROUPS);
        unsigned place = number / (channel_tiles * GROUPS * phases);
        channel = number % channel_tiles * tile_channels;
        group = number / channel_tiles % GROUPS;
        // Phases differ in their work, so a block gets another one in each round.
        unsigned phase_number = number / (channel_tiles * GROUPS) + place * (channel_tiles * GROUPS * phases) / BLOCKS;
        HF_UNROLL for (int j = 0; j < 4; ++j) {
            pixel[j] = first_pixel(j, place % axes[j].tiles);
            place /= axes[j].tiles;
            phase[j] = phase_number % axes[j].phases;
            phase_number /= axes[j].phases;
            taps[j] = axes[j].taps[0];
            HF_UNROLL for (int p = 1; p < most_phases; ++p)
                if (p < axes[j].phases && p == phase[j]) taps[j] = axes[j].taps[p];
        }
    }

    // Of one chunk of channels. Along the last axis, taps that are PERIOD apart share a patch.
    HF_DEVICE int outer_taps() const { return taps[0].count * taps[1].count * taps[2].count; }
    HF_DEVICE int inner_patches() const { return hf::min(taps[3].count, PERIOD); }

    // Calls visit(chunk, the patch's first tap on each axis), in the order in which the patches are multiplied.
    template <class Visit>
    HF_DEVICE void for_each_patch(Visit visit) const {
        int tap[4];
        HF_NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk)
            HF_NO_UNROLL for (tap[2] = 0; tap[2] < taps[2].count; ++tap[2])
                HF_NO_UNROLL for (tap[1] = 0; tap[1] < taps[1].count; ++tap[1])
                    HF_NO_UNROLL for (tap[0] = 0; tap[0] < taps[0].count; ++tap[0])
                        HF_NO_UNROLL for (tap[3] = 0; tap[3] < inner_patches(); ++tap[3]) visit(chunk, tap);
    }

    HF_DEVICE int first_channel(int per_group) const { return PLANES ? 0 : group * per_group; }

    HF_DEVICE Corner in_result(int more_channels) const {
        Corner corner{{first_channel(WRITTEN) + (channel + more_channels) / halves}};
        HF_UNROLL for (int j = 0; j < 4; ++j) corner.at[1 + j] = first_output(j);
        corner.at[3] += PLANES * group;
        return corner;
    }

    HF_DEVICE Corner in_image(int chunk, const int* tap) const {
        constexpr Axis axes[4] = {AXES};
        Corner corner{{first_channel(REDUCED) + chunk * panel_width}};
        HF_UNROLL for (int j = 0; j < 4; ++j) corner.at[1 + j] = pixel[j] * axes[j].image_step + taps[j].origin + tap[j] * axes[j].tap_step;
        return corner;
    }

    // The same, where `outer` counts the chunks and the taps of the first three axes.
    HF_DEVICE Corner in_image(int outer, int last_tap) const {
        int tap[4] = {0, 0, 0, last_tap};
        HF_UNROLL for (int j = 0; j < 3; ++j) tap[j] = outer % taps[j].count, outer /= taps[j].count;
        return in_image(outer, tap);
    }
};

HF_DEVICE void load_patches(const TensorMap& image, const TensorMap& gate) {
    unsigned number = 0;
    for_each_tile(TILES, BLOCKS, [&](const Tile tile) {
        tile.for_each_patch([&](int chunk, const int* tap) {
            const Corner corner = tile.in_image(chunk, tap);
            Barrier& barrier = barriers().patches.acquire(number, (PATCH_ROWS + GATE_ROWS) * row_bytes);
            fused::load_gates(patch_buffer(number), gate, corner, barrier);
            if (!SECOND_MN_MAJOR) hf::tma::load_box(patch_buffer(number), image, corner, barrier);
            HF_UNROLL for (int first = 0; first < SECOND_MN_MAJOR * PATCH_ROWS; first += panel_width)
                hf::tma::load_box(patch_buffer(number) + first * row_bytes, image, {{corner.at[4] + first, 0, 0, 0, corner.at[0]}}, barrier);
            ++number;
        });
    });
}

// The filter's axes are c, the taps of the pixels' axes other than the batch, and k. With KEEP_WEIGHTS, all of a block's
// tiles have the same weights, and they all fit.
HF_DEVICE void load_weights(const TensorMap& filter) {
    unsigned number = 0;
    for_each_tile(KEEP_WEIGHTS ? BLOCKS : TILES, BLOCKS, [&](const Tile tile) {
        tile.for_each_patch([&](int chunk, const int* tap) {
            constexpr Axis axes[4] = {AXES};
            const auto at = [&](int j, int own, int step) { return tile.taps[j].first_tap + own * step; };
            HF_NO_UNROLL for (int last = tap[3]; last < tile.taps[3].count; last += PERIOD, ++number) {
                Barrier& barrier = barriers().weights.acquire(number, weight_bytes);
                HF_UNROLL for (int first = 0; first < tile_channels; first += FIRST_MN_MAJOR || fused::has_glu ? panel_width : tile_channels) {
                    const int half = first / panel_width % halves, reduced = chunk * panel_width;
                    const int written = (tile.channel + first - half * panel_width + half * WRITTEN) / halves;
                    const int c = FIRST_MN_MAJOR ? written : reduced;
                    const int k = FIRST_MN_MAJOR ? tile.first_channel(REDUCED) + reduced : tile.first_channel(WRITTEN) + written;
                    const Corner corner{{c, at(0, tap[0], axes[0].filter_step), at(1, tap[1], axes[1].filter_step),
                                         at(3, last, axes[3].filter_step) + PLANES * tile.group, k}};
                    hf::tma::load_box(weight_buffer(number) + first * row_bytes, filter, corner, barrier);
                }
            }
        });
    });
}

// A multiplying group's place in the two rings. A buffer is released one step late, while the next product runs.
struct Reader {
    unsigned patch = 0, weights = 0;
    bool holds_weights, holds_patch;

    HF_DEVICE void skip(const Tile& tile) {
        patch += chunks * tile.outer_taps() * tile.inner_patches();
        weights += chunks * tile.outer_taps() * tile.taps[3].count;
    }

    HF_DEVICE void begin_tile() {
        holds_weights = holds_patch = false;
        if (KEEP_WEIGHTS) weights = 0;
    }

    HF_DEVICE void release_last() {
        if (holds_weights && !KEEP_WEIGHTS) barriers().weights.release(weights - 1);
        if (holds_patch) barriers().patches.release(patch - 1);
    }

    // So many chunks of channels from `first_chunk` on, each `Depth` deep. The group's share starts at `channel` of the weights.
    template <int Depth>
    HF_DEVICE void multiply(GroupSums& sums, const Tile& tile, const Prologue& prologue, int first_chunk, int chunk_count, int channel) {
        HF_NO_UNROLL for (int outer = 0; outer < chunk_count * tile.outer_taps(); ++outer) {
            HF_NO_UNROLL for (int first = 0; first < tile.inner_patches(); ++first, ++patch) {
                barriers().patches.wait(patch);
                if constexpr (!Prologue::is_empty)
                    fused::load_steps_in_box<PATCH_ROWS, Depth, ALTERNATE ? 1 : multiplying_groups>(
                        prologue, patch_buffer(patch), tile.in_image(first_chunk * tile.outer_taps() + outer, first));
                const hf::u8* pixels = patch_buffer(patch);
                HF_NO_UNROLL for (int tap = first; tap < tile.taps[3].count; tap += PERIOD, ++weights) {
                    barriers().weights.wait(weights);
                    const hf::u8* filter = weight_buffer(weights) + channel * row_bytes;
                    sums.multiply<Depth>([&](int set, int k) { return filter + set * panel_bytes + k * (FIRST_MN_MAJOR ? row_bytes : 2); },
                                         [&](int k) { return pixels + k * (SECOND_MN_MAJOR ? row_bytes : 2); },
                                         SECOND_MN_MAJOR ? panel_bytes : 16);
                    release_last();
                    holds_weights = true, holds_patch = false;
                    pixels += SHIFT_ROWS * row_bytes;
                }
                holds_patch = true;
            }
        }
    }
};

// The terms of the two channels that a lane's sums of a panel belong to.
HF_DEVICE ChannelTerms<2> own_terms(const Epilogue& epilogue, int first_channel) {
    ChannelTerms<2> terms;
    HF_UNROLL for (int i = 0; i < 2; ++i) {
        const auto one = epilogue.terms<1>(first_channel + hf::wave() % 4 * 16 + hf::lane() / 4 + 8 * i, GROUPS * WRITTEN);
        terms.scale[i] = one.scale[0], terms.bias[i] = one.bias[0];
    }
    return terms;
}

// With PLANES, the terms of a lane's four sums in eight columns: two neighbouring channels, twice.
HF_DEVICE ChannelTerms<4> column_terms(const Epilogue& epilogue, int first_column) {
    const auto pair = epilogue.terms<2, 2 - PLANE_COUNT % 2>(first_column + hf::lane() % 4 * 2, PLANE_COUNT);
    ChannelTerms<4> terms;
    HF_UNROLL for (int i = 0; i < 4; ++i) terms.scale[i] = pair.scale[i % 2], terms.bias[i] = pair.bias[i % 2];
    return terms;
}

HF_DEVICE void multiply_tiles(Writer writer, Prologue prologue, const Epilogue& epilogue, fused::Moments* partials, const fused::SavedNorm& norm) {
    prologue = fused::with_terms_in_lds(prologue, hf::lds<hf::u8>() + barriers_at + BARRIER_BYTES, GROUPS * REDUCED);
    const int group = writer.group, channel = ALTERNATE ? 0 : group * PANELS * panel_width;
    Reader reader;
    unsigned round = 0;
    HF_NO_UNROLL for (unsigned index = blockIdx.x; index < TILES; index += BLOCKS, ++round) {
        const Tile tile(index);
        if (ALTERNATE && round % 2 != group) {
            reader.skip(tile);
            continue;
        }
        const auto corner_of = [&](int set) { return tile.in_result(channel + set * panel_width); };
        writer.begin_tile(corner_of);
        ChannelTerms<2> terms[PANELS];
        HF_UNROLL for (int set = 0; set < PANELS * !PLANES; ++set)
            terms[set] = own_terms(epilogue, fused::has_glu ? corner_of(0).at[0] + set * WRITTEN / 2 : corner_of(set).at[0]);

        // A group that waited on a ring ahead of its turn could not tell one round of the ring from the next.
        if (ALTERNATE) barriers().turns[group].wait((round / 2 + 1 - group) % 2);
        hf::sync_wave();
        GroupSums sums;
        reader.begin_tile();
        if (REDUCED >= panel_width) reader.multiply<panel_width>(sums, tile, prologue, 0, REDUCED / panel_width, channel);
        if (REDUCED % panel_width) reader.multiply<REDUCED % panel_width>(sums, tile, prologue, REDUCED / panel_width, 1, channel);
        if (ALTERNATE && hf::lane() == 0) barriers().turns[1 - group].arrive();
        sums.settle();
        reader.release_last();
        // With PARTS_BY_BLOCK, all of a group's tiles have the same channels, and make one part of the statistics.
        const hf::i64 part = PARTS_BY_BLOCK ? blockIdx.x / (channel_tiles * GROUPS) * (1 + ALTERNATE) + ALTERNATE * group : tile.part();
        HF_UNROLL for (int set = 0; set < PANELS / halves; ++set) {
            const Corner corner = corner_of(set);
            fused::PanelMoments moments(partials + part * (GROUPS * WRITTEN) + corner.at[0], GROUPS * WRITTEN - corner.at[0],
                                        PARTS_BY_BLOCK && round > ALTERNATE);
            fused::PanelNormSums norm_sums(norm, corner.at[0], GROUPS * WRITTEN);
            const auto own = NORM_SUMS ? tile.own_columns() : fused::OwnColumns{};
            hf::Vec<T, 4> outputs[eighths];
            writer.write(set, corner, [&](int i, const hf::Vec<T, 4>* inputs) {
                const hf::Vec<T, 4>& residuals = inputs[0];
                hf::Vec<float, 4> values = sums.four(set, i);
                if constexpr (PLANES) values = epilogue.apply(values, column_terms(epilogue, tile.pixel[3] + 8 * i), residuals);
                else values = epilogue.apply(values, terms[set], residuals, inputs[WITH_RESIDUAL]);
                if constexpr (fused::has_glu) values = fused::glu(values, epilogue.apply(sums.four(1, i), terms[PANELS - 1], residuals));
                outputs[i] = hf::convert<T>(values);
                if constexpr (NORM_SUMS) norm_sums.add(i, outputs[i], inputs[WITH_RESIDUAL + WITH_MASK], own);
                return outputs[i];
            }, [&](hf::u8* rows) { tile.pool(rows, group); });
            if constexpr (NORM_SUMS) moments.write(norm_sums.sums);
            else if constexpr (fused::has_statistics) moments.write(outputs, tile.own_columns());
        }
    }
    if (writer.leads()) hf::tma::wait_stores<0>();
}

HF_KERNEL(conv_boxes, threads, HF_TENSOR_MAP image, HF_TENSOR_MAP filter, HF_TENSOR_MAP result
          STEP_IF(WITH_RESIDUAL)(, HF_TENSOR_MAP residual_map) STEP_IF(WITH_MASK)(, HF_TENSOR_MAP activated_map)
          STEP_IF(WITH_NORM_INPUT)(, HF_TENSOR_MAP norm_input_map) STEP_IF(WITH_GATE)(, HF_TENSOR_MAP gate_map)
          PROLOGUE_PARAMETERS EPILOGUE_PARAMETERS STATISTICS_PARAMETERS NORM_SUMS_PARAMETERS) {
    const int wave = own_wave(), loader = wave - 4 * multiplying_groups;
    if (loader >= 0 && loader < 3 && hf::lane() == 0) hf::tma::prefetch_map(loader == 0 ? image : loader == 1 ? filter : result);
    STEP_IF(WITH_GATE)(if (loader == 3 && hf::lane() == 0) hf::tma::prefetch_map(gate_map);)
    constexpr int reading_waves = ALTERNATE ? 4 : 4 * multiplying_groups;
    barriers().patches.start(reading_waves);
    barriers().weights.start(reading_waves);
    if (threadIdx.x < multiplying_groups) {
        barriers().turns[threadIdx.x].start(4);
        HF_UNROLL for (int i = 0; i < SLOTS; ++i) barriers().inputs[threadIdx.x][i].start(1);
    }
    hf::tma::publish_lds();
    __syncthreads();

    const TensorMap* maps[] = {&result STEP_IF(WITH_RESIDUAL)(, &residual_map) STEP_IF(WITH_MASK)(, &activated_map)
                               STEP_IF(WITH_NORM_INPUT)(, &norm_input_map) STEP_IF(WITH_GATE)(, &gate_map)};
    if (loader >= 0) {
        hf::tma::give_registers();
        if (loader == 0 && hf::lane() == 0) load_patches(image, *maps[step_inputs + WITH_GATE]);
        if (loader == 1 && hf::lane() == 0) load_weights(filter);
    } else {
        hf::tma::take_registers();
        multiply_tiles({result, maps + 1, barriers().inputs, wave / 4}, GIVEN_PROLOGUE, GIVEN_EPILOGUE, GIVEN_PARTIALS, GIVEN_NORM);
    }
}
