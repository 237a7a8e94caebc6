// Implicit GEMM, in every direction: out[first][second] = sum over depth of a[first][depth] * b[second][depth].
//
//                             first    second    depth    a       b        out
//     forward, backward data  pixel    channel   window   image   filter   result
//     WEIGHT_GRADIENT         window   channel   pixel    image   result   filter
//
// A block computes a TILE_M x TILE_N tile over its share of the depth. With more than one share (gridDim.y) it leaves
// fp32 partial sums, which `sum_splits` adds in a fixed order.
#include "tile/block_order.h"
#include "tile/pipeline.h"
#include "tile/write_sums.h"
#include "igemm_loader.h"

constexpr AxisName first_axis = WEIGHT_GRADIENT ? Window : Pixel, depth_axis = WEIGHT_GRADIENT ? Pixel : Window;
constexpr Role b_role = WEIGHT_GRADIENT ? Result : Filter, out_role = WEIGHT_GRADIENT ? Filter : Result;
constexpr int threads = WAVES_M * WAVES_N * HF_WAVE, wave_m = TILE_M / WAVES_M, wave_n = TILE_N / WAVES_N;

// An operand that is contiguous along its lines stays so in LDS if the tile operation can read that, and else is turned.
template <int Lines, bool AlongLines, int LineUnit, bool LineMajor = AlongLines && hf::matrix::reads_line_major<T>>
using OperandTile = hf::Either<PADDED, PaddedTile<T, Lines, TILE_K, LineMajor>,
                               LdsTile<T, Lines, TILE_K, LineMajor, LineMajor ? LineUnit : TILE_K, AlongLines && !LineMajor>>;

using TileB = OperandTile<TILE_N, B_ALONG_LINES, wave_n>;
using Sums = Product<T, 1, wave_m / 16, wave_n / 16, OperandTile<TILE_M, A_ALONG_LINES, 64>::line_major, TileB, WAVES_M, MATH>;
// Queuing a whole stage delays the next loads, which only a third buffer makes up for.
constexpr bool queued = Sums::queues && STAGES > 2;
constexpr int woven = queued ? Sums::rows : 1, steps = TILE_K / Sums::Op::depth;
using TileA = OperandTile<TILE_M, A_ALONG_LINES, queued ? 64 : wave_m>;

#if DYNAMIC
#define PARTIALS_ARGUMENT , void* __restrict__ partial_sums
#define GIVEN_PARTIALS partial_sums
#define SHAPE_ARGUMENTS , Sizes sizes, Strides strides
#define GIVEN_SHAPE Shape{sizes, strides, {}, {}}
#else
#define PARTIALS_ARGUMENT
#define GIVEN_PARTIALS out
#define SHAPE_ARGUMENTS
#define GIVEN_SHAPE Shape{Sizes{SIZES}, Strides{STRIDES}, {}, {}}
#endif

// Which tile of which group and phase. Tiles that read the same part of the image come together, to meet in L2.
struct Block {
    int first, second, group;

    HF_DEVICE Block(Shape& shape, unsigned number) {
        const unsigned seconds = hf::ceil_div(shape.channels, TILE_N), phases = shape.phase_count();
        second = number % seconds * TILE_N;
        number /= seconds;
        if (PHASED) shape.enter_phase(number % phases);
        number /= phases;
        // A division by an argument runs on the vector unit, and a buffer descriptor cannot lie in its registers.
        group = DYNAMIC ? hf::uniform(number % shape.groups) : number % shape.groups;
        first = number / shape.groups * TILE_M;
    }
};

template <AxisName Name>
HF_DEVICE Spot<INDEX> out_spot(const Shape& shape, int index) {
    const Place place = shape.place<out_role, Name>(index);
    return {place.offset, index < shape.count<Name>() && place.room > 0};
}

// A tile of partial sums is contiguous the same way as the output.
HF_DEVICE int partial_index(int first, int second) {
    return OUT_ALONG_FIRST ? second * TILE_M + first : first * TILE_N + second;
}

HF_MATRIX_KERNEL(igemm, threads, RESIDENT, const T* __restrict__ a, const T* __restrict__ b, void* __restrict__ out
                 PARTIALS_ARGUMENT SHAPE_ARGUMENTS EPILOGUE_PARAMETERS) {
    Shape shape = GIVEN_SHAPE;
    const unsigned splits = SPLIT ? gridDim.y : 1;
    unsigned tile = blockIdx.x, split = SPLIT ? blockIdx.y : 0;
    if constexpr (DIES > 1) {
        const unsigned number = tile_of_block<DIES>(tile + split * gridDim.x, splits * gridDim.x);
        split = SPLIT ? number / gridDim.x : 0;
        tile = number - split * gridDim.x;
    }
    const Block block(shape, tile);
    Loader<Image, first_axis, depth_axis, TileA, threads, A_WIDTH, A_GATHERED, A_DEPTH_STRIDE, woven> load_a(
        shape, a, block.group, block.first);
    Loader<b_role, Channel, depth_axis, TileB, threads, B_WIDTH, B_GATHERED, B_DEPTH_STRIDE> load_b(
        shape, b, block.group, block.second);

    const unsigned stages = hf::ceil_div(shape.count<depth_axis>(), TILE_K);
    const int first_stage = split * (stages / splits) + hf::min(split, stages % splits);
    const int own_stages = stages / splits + (split < stages % splits);

    const int own_m = hf::wave() % WAVES_M * wave_m, own_n = hf::wave() / WAVES_M % WAVES_N * wave_n;
    const auto tile_b = [](int buffer) { return hf::sole_lds<T>() + buffer * (TileA::elements + TileB::elements); };
    const auto tile_a = [&](int buffer) { return tile_b(buffer) + TileB::elements; };
    const INDEX group_offset = block.group * shape.of<out_role>().group;
    const Epilogue epilogue = GIVEN_EPILOGUE.from(block.group * shape.channels, group_offset);
    const auto writer = sums_writer<Sums, OUT_ALONG_FIRST, OUT_WIDTH, 1>(
        [&](int i) { return out_spot<first_axis>(shape, block.first + own_m + i); },
        [&](int j) { return out_spot<Channel>(shape, block.second + own_n + j); });
    epilogue.from(block.second, 0).prefetch_terms(hf::min(TILE_N, shape.channels - block.second));
    if (split == 0) writer.prefetch(epilogue);

    Sums product;
    run_pipeline<STAGES, steps, queued>(
        product, own_stages,
        [&](int stage, int buffer) {
            load_a.start(shape, tile_a(buffer), (first_stage + stage) * TILE_K);
            load_b.start(shape, tile_b(buffer), (first_stage + stage) * TILE_K);
        },
        [&](int buffer) {
            load_a.finish(tile_a(buffer));
            load_b.finish(tile_b(buffer));
        },
        [&](int buffer, int step) {
            constexpr int depth = Sums::Op::depth;
            if constexpr (queued) {
                const int group_m = own_m / (4 * wave_m) * (4 * wave_m);
                product.queue_step<TileA>(tile_a(buffer), group_m, tile_b(buffer), own_n, step * depth);
            } else {
                const auto at = [&](int i, int row, int line, int k) {
                    return TileA::in_fragment(tile_a(buffer), own_m, row, i * depth, line, k);
                };
                product.step<steps>(step, [](int) { return 0; }, at, tile_b(buffer), own_n);
            }
        });

    if (SPLIT && (!DYNAMIC || splits > 1)) {
        float* partials = static_cast<float*>(GIVEN_PARTIALS) + (hf::i64(tile) * splits + split) * (TILE_M * TILE_N);
        constexpr int run = OUT_ALONG_FIRST ? 1 : Sums::Op::run;
        HF_UNROLL for (int row = 0; row < Sums::rows; ++row)
            HF_UNROLL for (int r = 0; r < Sums::columns * Sums::results; r += run) {
                const int first = own_m + row * 16 + Sums::Op::first(r % Sums::results);
                const int second = own_n + r / Sums::results * 16 + Sums::Op::second(r % Sums::results);
                hf::Vec<float, run> values;
                HF_UNROLL for (int i = 0; i < run; ++i) values[i] = product.sums[0][row][r + i];
                hf::store(partials + partial_index(first, second), values);
            }
    } else {
        decltype(writer)::Residuals residuals;
        writer.write<false>(product, 0, hf::sole_lds<T>(), static_cast<T*>(out) + group_offset, epilogue, block.second + own_n,
                            shape.channels, residuals);
    }
}

#if SPLIT
constexpr int sum_threads = 256, quads = TILE_M * TILE_N / 4;

// Grid: the tiles, by as many blocks as cover a tile. `teams` threads, a power of two, share each four outputs.
HF_KERNEL(sum_splits, sum_threads, const float* __restrict__ partials, T* __restrict__ out, int splits, int teams
          SHAPE_ARGUMENTS EPILOGUE_PARAMETERS) {
    __shared__ hf::Vec<float, 4> shares[sum_threads];
    if (DYNAMIC && splits == 1) return;  // igemm has written the result itself
    const int width = sum_threads / teams, team = threadIdx.x / width, quad = blockIdx.y * width + threadIdx.x % width;
    const float* own = partials + hf::i64(blockIdx.x) * splits * (4 * quads) + 4 * hf::min(quad, quads - 1);
    hf::Vec<float, 4> total{};
    for (int split = team; split < splits; split += 4 * teams) {
        hf::Vec<float, 4> parts[4];
        HF_UNROLL for (int i = 0; i < 4; ++i)
            parts[i] = hf::load_if<4>(split + i * teams < splits, own + hf::i64(split + i * teams) * (4 * quads));
        HF_UNROLL for (int e = 0; e < 4; ++e) total[e] += (parts[0][e] + parts[1][e]) + (parts[2][e] + parts[3][e]);
    }
    shares[threadIdx.x] = total;
    __syncthreads();
    if (team > 0 || quad >= quads) return;
    for (int other = 1; other < teams; ++other)
        HF_UNROLL for (int e = 0; e < 4; ++e) total[e] += shares[other * width + threadIdx.x][e];

    Shape shape = GIVEN_SHAPE;
    const Block block(shape, blockIdx.x);
    constexpr int length = OUT_ALONG_FIRST ? TILE_M : TILE_N, run = hf::min(OUT_WIDTH, 4);
    HF_UNROLL for (int e = 0; e < 4; e += run) {
        const int along = quad * 4 % length + e, across = quad * 4 / length;
        const auto first = out_spot<first_axis>(shape, block.first + (OUT_ALONG_FIRST ? along : across));
        const int channel = block.second + (OUT_ALONG_FIRST ? across : along);
        const auto second = out_spot<Channel>(shape, channel);
        const INDEX offset = block.group * shape.of<out_role>().group + first.offset + second.offset;
        hf::Vec<float, run> values;
        HF_UNROLL for (int i = 0; i < run; ++i) values[i] = total[e + i];
        if (first.inside && second.inside)
            GIVEN_EPILOGUE.store<OUT_ALONG_FIRST ? 1 : run>(out, offset, block.group * shape.channels + channel, values);
    }
}
#endif
