// Implicit GEMM, in every direction: out[first][second] = sum over depth of a[first][depth] * b[second][depth].
//
//                             first    second    depth    a       b        out
//     forward, backward data  pixel    channel   window   image   filter   result
//     WEIGHT_GRADIENT         window   channel   pixel    image   result   filter
//
// A tile is TILE_M x TILE_N sums over one share of the depth. With more than one share (gridDim.y) it leaves fp32 partial
// sums, which `sum_splits` adds.
#include "tile/split_k.h"
#include "igemm_view.h"

// An operand that is MN-major stays so in LDS if the tile operation READS_MN_MAJOR, and else is transposed.
template <int MnSize, bool AlongMn, int MnUnit = MnSize, bool MnMajor = AlongMn && READS_MN_MAJOR>
using OperandTile = hf::Either<PADDED, PaddedTile<T, MnSize, TILE_K, MnMajor>,
                               LdsTile<T, MnSize, TILE_K, MnMajor, MnMajor ? MnUnit : TILE_K, AlongMn && !MnMajor>>;

using TileA = OperandTile<TILE_M, a_runs.along_mn>;
using TileB = OperandTile<TILE_N, b_runs.along_mn, hf::matrix::has_group_product ? wave_n : TILE_N>;
using Sums = Product<T, 1, wave_m / 16, wave_n / 16, TileA::mn_major, TileB, WAVES_M, MATH>;
constexpr int step_depth = Sums::Op::depth, steps = TILE_K / step_depth;
constexpr int tile_rows = TILE_M / Operand<Image>::rows * Operand<Image>::rows;  // those that are used

// The tile's row that is a wave's i-th. Four waves that queue their steps take 16 rows each, in turns.
HF_DEVICE int own_row(unsigned i) { return QUEUED ? own_m(hf::wave() / 4 * 4) + i / 16 * 64 + hf::wave() % 4 * 16 + i % 16 : own_m() + i; }

HF_DEVICE T* tile_b(int buffer) { return hf::sole_lds<T>() + buffer * (TileA::elements + TileB::elements); }
HF_DEVICE T* tile_a(int buffer) { return tile_b(buffer) + TileB::elements; }

#if DYNAMIC
#define SHAPE_ARGUMENTS , Sizes sizes, Strides strides
#define GIVEN_SHAPE Shape{sizes, strides, {}, {}}
#else
#define SHAPE_ARGUMENTS
#define GIVEN_SHAPE Shape{Sizes{SIZES}, Strides{STRIDES}, {}, {}}
#endif

// Which tile of which group and phase. Tiles that read the same part of the image come together, to meet in L2.
struct Tile {
    Shape shape;
    int first, second, group, part;  // tiles with the same `part` have the same pixels

    HF_DEVICE Tile(const Shape& whole, unsigned number) : shape(whole) {
        const unsigned seconds = hf::ceil_div(shape.channels, tile_channels), phases = shape.phase_count();
        second = number % seconds * tile_channels;
        number /= seconds;
        if (PHASED) shape.enter_phase(number % phases);
        part = number / phases / shape.groups * phases + number % phases;
        number /= phases;
        // A division by an argument runs on the vector unit, and a buffer descriptor cannot lie in its registers.
        group = DYNAMIC || shape.groups > 1 ? hf::uniform(number % shape.groups) : 0;
        first = number / shape.groups * tile_rows;
    }

    template <Role Of>
    HF_DEVICE INDEX group_offset() const {
        INDEX offset = group * shape.of<Of>().group;
        HF_UNROLL for (int j = 0; j < 3 * (Of == Image); ++j) offset += shape.corner(j) * shape.of<Of>().spatial[j];
        return offset;
    }

    template <AxisName Name>
    HF_DEVICE Spot<INDEX> out_spot(int index) const {
        Place place{index * shape.strides.out_row, 1};
        if constexpr (Name != first_axis || !EVEN_ROWS) place = shape.place<out_role, Name>(index);
        const bool is_used = Name != first_axis || tile_rows == TILE_M || index - first < tile_rows;
        return {place.offset, index < shape.count<Name>() && place.room > 0 && is_used};
    }
};

// A tile with one share of its depth.
struct Share : Tile { unsigned number, split, splits; };

HF_DEVICE Share share_of(const Shape& shape, unsigned tile) {
    const unsigned splits = SPLIT ? gridDim.y : 1;
    unsigned split = SPLIT ? blockIdx.y : 0;
    if constexpr (DIES > 1) {
        const unsigned number = tile_of_block<DIES>(tile + split * tile_count(), splits * tile_count());
        split = SPLIT ? number / tile_count() : 0;
        tile = number - split * tile_count();
    }
    return {{shape, tile}, tile, split, splits};
}

struct Loader {
    Share tile;
    ThreadLoader<Operand<Image>, TileA> a;
    ThreadLoader<Operand<b_role>, TileB> b;
    int first_stage, stages;
    static constexpr int copies = decltype(a)::mn_slots + decltype(b)::mn_slots;  // in a stage, with DIRECT_LOADS

    HF_DEVICE Loader(const Share& share, const T* tensor_a, const T* tensor_b, const LoadSteps& steps)
        : tile(share), a({tile.shape}, tensor_a + tile.group_offset<Image>(), tile.first, steps.of_group(tile.group)),
          b({tile.shape}, tensor_b + tile.group_offset<b_role>(), tile.second) {
        const unsigned all = hf::ceil_div(tile.shape.count<depth_axis>(), TILE_K);
        first_stage = hf::uniform(tile.split * (all / tile.splits) + hf::min(tile.split, all % tile.splits));
        stages = all / tile.splits + (tile.split < all % tile.splits);
    }

    HF_DEVICE void start(int stage, int buffer) {
        a.start({tile.shape}, tile_a(buffer), (first_stage + stage) * TILE_K);
        b.start({tile.shape}, tile_b(buffer), (first_stage + stage) * TILE_K);
    }

    HF_DEVICE void finish(int buffer) const { a.finish(tile_a(buffer)), b.finish(tile_b(buffer)); }
};

// A tile of partial sums is contiguous the same way as the output.
HF_DEVICE int partial_index(int first, int second) { return OUT_ALONG_FIRST ? second * TILE_M + first : first * TILE_N + second; }

HF_MATRIX_KERNEL(igemm, threads, RESIDENT, const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ out,
                 float* __restrict__ split_sums SHAPE_ARGUMENTS PROLOGUE_PARAMETERS EPILOGUE_PARAMETERS STATISTICS_PARAMETERS) {
    hf::claim_lds();
    const Shape whole = GIVEN_SHAPE;
    const auto x_steps = LoadSteps::start(GIVEN_PROLOGUE, whole.window.fastest, whole.groups * whole.window.fastest);
    const auto loader_of = [&](unsigned number) HF_INLINE { return Loader(share_of(GIVEN_SHAPE, number), a, b, x_steps); };
    run_pipeline<steps, QUEUED>(loader_of, [&](const Share tile, auto run) HF_INLINE {
        const int own_channel = tile.second + own_n() / halves;
        const int first_channel = tile.group * tile.shape.channels, channels = hf::min(tile_channels, tile.shape.channels - tile.second);
        const INDEX group_offset = tile.group_offset<out_role>();
        const Epilogue epilogue = GIVEN_EPILOGUE.from(first_channel, group_offset);
        const auto writer = sums_writer<Sums, OUT_ALONG_FIRST, OUT_WIDTH, 1>(
            [&](int i) HF_INLINE { return tile.out_spot<first_axis>(tile.first + own_row(i)); },
            [&](int j) HF_INLINE { return tile.out_spot<Channel>(own_channel + j); });
        epilogue.from(tile.second, 0).prefetch_terms(channels);
        if (tile.split == 0) writer.template prefetch<QUEUED && OUT_ALONG_FIRST ? 16 : TILE_M + TILE_N>(epilogue);

        Sums product;
        const int wave = Sums::is_grouped && multiplying_waves > 4 ? own_wave() : hf::wave();  // a group's addresses are scalars
        run(product, [&](int buffer, int step) HF_INLINE {
            if constexpr (QUEUED) {
                product.queue_step<TileA>(tile_a(buffer), own_m(wave / 4 * 4), tile_b(buffer), own_n(wave), step * step_depth);
            } else {
                const auto at = [&](int i, int row, int mn, int k) {
                    return TileA::in_fragment(tile_a(buffer), own_m(), row, i * step_depth, mn, k);
                };
                product.step<steps>(step, [](int) { return 0; }, at, tile_b(buffer), own_n(wave));
            }
        });

        if (SPLIT && (!DYNAMIC || tile.splits > 1)) {
            float* own = split_sums + (hf::i64(tile.number) * tile.splits + tile.split) * (TILE_M * TILE_N);
            constexpr int width = OUT_ALONG_FIRST ? 1 : Sums::Op::run;
            HF_UNROLL for (int row = 0; row < Sums::rows; ++row)
                HF_UNROLL for (int r = 0; r < Sums::columns * Sums::results; r += width) {
                    const int first = own_row(row * 16) + Sums::Op::first(r % Sums::results);
                    const int second = own_n() + r / Sums::results * 16 + Sums::Op::second(r % Sums::results);
                    hf::Vec<float, width> values;
                    HF_UNROLL for (int i = 0; i < width; ++i) values[i] = product.sums[0][row][r + i];
                    hf::store(own + partial_index(first, second), values);
                }
        } else {
            typename decltype(writer)::Residuals residuals;
            TileStatistics::start();
            writer.template write<false>(product, 0, strips(), out + group_offset, epilogue, own_channel, tile.shape.channels, residuals);
            TileStatistics::finish(GIVEN_PARTIALS, hf::i64(tile.part) * whole.groups * whole.channels + first_channel + tile.second, channels);
        }
    });
}

#if SPLIT
// Grid: the tiles, by as many blocks as cover a tile.
HF_KERNEL(sum_splits, 256, const float* __restrict__ partials, T* __restrict__ out, int splits, int teams
          SHAPE_ARGUMENTS EPILOGUE_PARAMETERS) {
    if (DYNAMIC && splits == 1) return;  // igemm has written the result itself
    constexpr int sums = TILE_M * TILE_N, length = OUT_ALONG_FIRST ? TILE_M : TILE_N, run = hf::min(OUT_WIDTH, 4);
    const SplitSum<256, 4, 8> sum(blockIdx.y, teams);
    const float* own = partials + hf::i64(blockIdx.x) * splits * sums + 4 * hf::min(sum.item, sums / 4 - 1);
    sum.run(own, sums, splits, sum.item < sums / 4, [&](const hf::Vec<float, 4>& total) {
        const Tile tile(GIVEN_SHAPE, blockIdx.x);
        HF_UNROLL for (int e = 0; e < 4; e += run) {
            const int along = sum.item * 4 % length + e, across = sum.item * 4 / length;
            const auto first = tile.out_spot<first_axis>(tile.first + (OUT_ALONG_FIRST ? along : across));
            const int channel = tile.second + (OUT_ALONG_FIRST ? across : along);
            const auto second = tile.out_spot<Channel>(channel);
            const INDEX offset = tile.group_offset<out_role>() + first.offset + second.offset;
            hf::Vec<float, run> values;
            HF_UNROLL for (int i = 0; i < run; ++i) values[i] = total[e + i];
            if (first.inside && second.inside)
                GIVEN_EPILOGUE.store<OUT_ALONG_FIRST ? 1 : run>(out, offset, tile.group * tile.shape.channels + channel, values);
        }
    });
}
#endif
