// How patch.hip brings a stage of the image and of the weights into LDS.
#include "patch_shape.h"

HF_DEVICE unsigned own_item(int slot) { return slot * loading_threads + threadIdx.x % loading_threads; }

// What an element of a granule is. With FOLDED_WORDS, a granule is two columns that are loaded as whole words, and its
// elements stay in the order of those.
struct Folded { int column, channel; };
HF_DEVICE constexpr Folded folded(int element) {
    if (!FOLDED_WORDS) return {element / granule_channels, element % granule_channels};
    if (element >= 2 * merged.reduced) return {0, merged.reduced};
    return image_strides.width == 1 ? Folded{element % 2, element / 2} : Folded{element / merged.reduced, element % merged.reduced};
}

// Where channels are contiguous, neighbouring threads copy a position's granules. Elsewhere a thread gathers them all.
template <bool Gathered>
struct PatchLoader {
    static constexpr int sharing = Gathered ? 1 : GRANULES, own_granules = GRANULES / sharing;
    static constexpr int items = down.residues * SPAN * across.residues * sharing, slots = hf::ceil_div(items, loading_threads);

    hf::Readable<T, BUFFERED> image;
    INDEX offsets[slots];
    unsigned exists[slots];  // bit j: folded column j is inside the image; bit FOLD + z: so is tap z in depth
    hf::Either<Gathered, hf::Gather<T, granule_size, FOLDED_WORDS ? 2 : 1>, hf::Copy<T, granule_size>> copies[slots][own_granules];

    struct Item {
        unsigned granule, column_residue, position, row_residue;

        HF_DEVICE Item(int slot) {
            const unsigned item = own_item(slot), spot = item / sharing;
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

    static HF_DEVICE bool has(int slot) { return (slot + 1) * loading_threads <= items || slot * loading_threads + loading_thread() < items; }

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
            if constexpr (FOLDED_WORDS) {
                HF_UNROLL for (int word = 0; word < 4; ++word) {
                    const bool wanted = (columns & 1) && word < merged.reduced;
                    copies[slot][0].start(word, from, word * (image_strides.width == 1 ? image_strides.channel : 2), wanted);
                }
            } else if constexpr (Gathered) {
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
                if (BUFFERED && (slot + 1) * loading_threads > items) copies[slot][g].arrive();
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
