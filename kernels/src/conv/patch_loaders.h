// How patch.hip brings a stage of the image and of the weights into LDS.
#include "patch_shape.h"

HF_DEVICE unsigned own_item(int slot) { return slot * loading_threads + threadIdx.x % loading_threads; }
HF_DEVICE bool has_item(int slot, int items) { return (slot + 1) * loading_threads <= items || slot * loading_threads + loading_thread() < items; }

// What an element of a granule is. With FOLDED_WORDS, a granule is two columns that are loaded as whole words, and its
// elements stay in the order of those.
struct Folded { int column, channel; };
HF_DEVICE constexpr Folded folded(int element) {
    if (!FOLDED_WORDS) return {element / granule_channels, element % granule_channels};
    if (element >= 2 * merged.reduced) return {0, merged.reduced};
    return image_strides.width == 1 ? Folded{element % 2, element / 2} : Folded{element / merged.reduced, element % merged.reduced};
}

// A stage's tap in depth and its first channel.
struct Stage {
    int z, channel;

    HF_DEVICE Stage(unsigned number) : z(number / chunks), channel(number % chunks * stage_channels) {}
    HF_DEVICE INDEX offset() const { return channel * image_strides.channel + z * deep.residue_step * image_strides.depth; }
    // Only the last chunk can be short.
    HF_DEVICE bool has(int more) const { return more <= (merged.reduced - 1) % stage_channels || channel + more < merged.reduced; }
};

// Where a thread's granule lies in the image, in the first stage.
struct Source {
    INDEX offset;
    unsigned exists;  // bit j: folded column j is inside the image; bit FOLD + z: so is tap z in depth
    int image;

    static HF_DEVICE Source of(Point at, int row_residue, int more_columns, int granule, bool is_needed) {
        const int d = at.depth() * deep.step + deep.origin;
        const int h = at.row * down.step + down.origin + row_residue * down.residue_step;
        const int w = at.whole_column() * across.step + across.origin + more_columns;
        unsigned bits = 0;
        HF_UNROLL for (int j = 0; j < FOLD; ++j) bits |= unsigned(unsigned(w + j * FOLD_STEP) < across.image_length) << j;
        HF_UNROLL for (int z = 0; z < deep.residues; ++z)
            bits |= unsigned(unsigned(d + z * deep.residue_step) < deep.image_length) << (FOLD + z);
        return {image_strides.at(at.image(), d, h, w) + granule * granule_size * image_strides.channel,
                is_needed && unsigned(h) < down.image_length ? bits : 0, at.image()};
    }

    HF_DEVICE bool has(Stage stage, int column = 0) const { return !(~exists & (1u << FOLD << stage.z | 1u << column)); }
};

HF_DEVICE int place_in_patch(unsigned granule, unsigned column_residue, unsigned row_residue, unsigned position) {
    return granule_size * (granule * GRANULE_PITCH + column_residue * COLUMN_RESIDUE_PITCH + row_residue * ROW_RESIDUE_PITCH + position);
}

// Where channels are contiguous, neighbouring threads copy a position's granules. Elsewhere a thread gathers them all.
template <bool Gathered>
struct PatchLoader {
    static constexpr int sharing = Gathered ? 1 : GRANULES, own_granules = GRANULES / sharing;
    static constexpr int items = down.residues * SPAN * across.residues * sharing, slots = hf::ceil_div(items, loading_threads);
    using Run = hf::Either<Gathered, hf::Gather<T, granule_size, FOLDED_WORDS ? 2 : 1>, hf::Copy<T, granule_size, !Prologue::is_empty>>;

    hf::Readable<T, BUFFERED> image;
    LoadSteps steps;
    Source sources[slots];
    Run copies[slots][own_granules];
    SteppedRun<granule_size> stepped[slots][own_granules];

    struct Item {
        unsigned granule, column_residue, position, row_residue;

        HF_DEVICE Item(int slot) {
            const unsigned item = own_item(slot), spot = item / sharing;
            granule = item % sharing;
            column_residue = spot % across.residues;
            position = down.residues == 1 ? spot / across.residues : spot / across.residues % SPAN;
            row_residue = down.residues == 1 ? 0 : spot / across.residues / SPAN;
        }

        HF_DEVICE T* in(T* patch, int more_granules) const { return patch + place_in_patch(granule + more_granules, column_residue, row_residue, position); }
    };

    HF_DEVICE PatchLoader(const T* group, const LoadSteps& steps, int first_position, int last_position)
        : image(hf::readable<BUFFERED>(group)), steps(steps) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const Item item(slot);
            const int position = first_position + item.position;
            sources[slot] = Source::of(Point(hf::min(position, last_position), down.positions, across.positions), item.row_residue,
                                       item.column_residue * across.residue_step, item.granule, has_item(slot, items) && position <= last_position);
        }
    }

    HF_DEVICE void start(T* patch, Stage stage) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            const Item item(slot);
            const Source& source = sources[slot];
            const auto from = image + (source.offset + stage.offset());
            if constexpr (FOLDED_WORDS) {
                HF_UNROLL for (int word = 0; word < 4; ++word)
                    copies[slot][0].start(word, from, word * (image_strides.width == 1 ? image_strides.channel : 2), source.has(stage) && word < merged.reduced);
            } else if constexpr (Gathered) {
                HF_UNROLL for (int e = 0; e < granule_size * GRANULES; ++e) {
                    const int g = e / granule_size, j = e % granule_size / granule_channels;
                    const int channel = g * granule_channels + e % granule_channels;
                    copies[slot][g].start(e % granule_size, from + j * FOLD_STEP * image_strides.width,
                                          channel * image_strides.channel, source.has(stage, j) && stage.has(channel));
                }
            } else if (BUFFERED || has_item(slot, items)) {
                copies[slot][0].start(item.in(patch, 0), from, source.has(stage) && stage.has(item.granule * granule_size));
            }
            HF_UNROLL for (int g = 0; g < own_granules; ++g)
                stepped[slot][g].start(steps, source.image, stage.channel + (item.granule + g) * granule_size, source.has(stage));
        }
    }

    HF_DEVICE void finish(T* patch) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot)
            HF_UNROLL for (int g = 0; g < own_granules; ++g) {
                if (BUFFERED && (slot + 1) * loading_threads > items) copies[slot][g].arrive();
                if (has_item(slot, items)) stepped[slot][g].finish(steps, copies[slot][g]).finish(Item(slot).in(patch, g));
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
    static constexpr int slots = hf::ceil_div(Weights::elements / granule_size, loading_threads);
    hf::Copy<T, granule_size> copies[slots];

    static HF_DEVICE int own(int slot) { return granule_size * own_item(slot); }
    static HF_DEVICE bool has(int slot) { return own(slot) < Weights::elements; }

    HF_DEVICE void start(T* tile, hf::Readable<T, BUFFERED> from) {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot)
            if (BUFFERED || has(slot)) copies[slot].start(tile + own(slot), from + own(slot), !BUFFERED || has(slot));
    }

    HF_DEVICE void finish(T* tile) const {
        HF_UNROLL for (int slot = 0; slot < slots; ++slot) {
            if (BUFFERED && (slot + 1) * loading_threads * granule_size > Weights::elements) copies[slot].arrive();
            if (has(slot)) copies[slot].finish(tile + own(slot));
        }
    }
};
