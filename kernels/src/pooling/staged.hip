// Tiles pooled from LDS to LDS, so that global memory sees only aligned 16-byte accesses whatever the row length.
//
// A band is one tile thick along the slowest axis, and whole along the others. A block takes BANDS neighbouring bands,
// across images if need be, so that its sources are one unbroken range of memory and so are its targets.
// SOURCE_CHUNKS and TARGET_CHUNKS bound those ranges.
#include "tile.h"

using Slowest = hf::Either<BANDS_IN_DEPTH, D, H>;
constexpr int band_tiles = image_tiles / Slowest::tiles;
constexpr Flat all_bands = Flat(OUTER) * Slowest::tiles;

// Where a band's `source`th row or slice starts, and likewise for its targets. Both stay within the band's image.
HF_DEVICE Offset source_edge(Flat band, int source) {
    const int number = peel<Slowest::tiles>(band);
    const int row = hf::min(hf::max(Slowest::source_at(number, source), 0), Slowest::sources);
    return band * source_image + row * (source_image / Slowest::sources);
}

HF_DEVICE Offset target_edge(Flat band, int target) {
    const int row = hf::min(peel<Slowest::tiles>(band) * Slowest::tile + target, Slowest::targets);
    return band * target_image + row * (target_image / Slowest::targets);
}

// Elements `begin` to `end` of a tensor, and their copy in LDS, which starts at the chunk boundary before them.
struct Range {
    Offset begin, end;
    HF_DEVICE Offset base() const { return begin & ~Offset(chunk - 1); }

    template <class Elem>
    HF_DEVICE void fetch(Elem* staged, const Elem* tensor) const {
        constexpr int rounds = hf::ceil_div(SOURCE_CHUNKS, THREADS);
        const int length = end - base();
        Vec<Elem, chunk> values[rounds];
        HF_UNROLL for (int round = 0; round < rounds; ++round) {
            const int at = (round * THREADS + threadIdx.x) * chunk;
            values[round] = load_chunk<source_total, false>(at < length, tensor, base() + at, Elem{});
        }
        HF_UNROLL for (int round = 0; round < rounds; ++round) {
            const int at = (round * THREADS + threadIdx.x) * chunk;
            if (at < length) hf::store(staged + at, values[round]);
        }
    }

    template <class Elem>
    HF_DEVICE void flush(Elem* tensor, const Elem* staged) const {
        const int head = begin - base(), length = end - base();
        HF_UNROLL for (int round = 0; round < hf::ceil_div(TARGET_CHUNKS, THREADS); ++round) {
            const int at = (round * THREADS + threadIdx.x) * chunk;
            if (at >= head && at + chunk <= length) hf::store(tensor + base() + at, hf::load<chunk>(staged + at));
        }
        // The first and last chunks are shared with other blocks, so they go an element at a time.
        const int lane = threadIdx.x, at = lane < chunk ? lane : length / chunk * chunk + lane - chunk;
        const bool shared = lane < chunk ? head > 0 : lane < 2 * chunk;
        if (shared && at >= head && at < length) tensor[base() + at] = staged[at];
    }
};

HF_KERNEL(pool_staged, THREADS, POOL_TENSORS) {
    T* staged_source = hf::lds<T>();
    T* staged_target = staged_source + SOURCE_CHUNKS * chunk;
    INDEX* staged_indices = reinterpret_cast<INDEX*>(staged_target + TARGET_CHUNKS * chunk);

    const Flat first = Flat(blockIdx.x) * BANDS, last = hf::min(first + BANDS, all_bands) - 1;
    const Range sources{source_edge(first, 0), source_edge(last, Slowest::span)};
    const Range targets{target_edge(first, 0), target_edge(last, Slowest::tile)};
    sources.fetch(staged_source, source);
    if constexpr (reads_indices) sources.fetch(staged_indices, indices);
    __syncthreads();

    const Flat first_image = first / Slowest::tiles;
    const int skipped = first % Slowest::tiles * band_tiles, count = (last - first + 1) * band_tiles;
    HF_NO_UNROLL for (int item = threadIdx.x; item < count; item += THREADS) {
        hf::u32 image = skipped + item;
        Tile tile = peel_tile(image);
        tile.source_origin += int(Offset((first_image + image) * source_image) - sources.base());
        tile.target_origin += int(Offset((first_image + image) * target_image) - targets.base());
        tile.pool(staged_source, staged_target, staged_indices);
    }
    __syncthreads();

    targets.flush(target, staged_target);
    if constexpr (saves_indices) targets.flush(indices, staged_indices);
}
