// Moves one operand's tiles from its tensor to LDS, in runs of `Width` elements along the tile's contiguous axis.
//
// A run is contiguous in the tensor too, or `Gathered`: neighbouring channels of one position, loaded one by one.
// Neighbouring threads then take neighbouring positions, so an NCHW tensor changes its layout on the way.
//
// A turned tile (tile/lds_tile.h) is the exception: its runs lie along the lines, though it is depth-major. A thread
// loads a stack of runs at neighbouring depths, and transposes it in registers.
#include "platform/async_copy.h"
#include "igemm_shape.h"

// How the runs of a tile are dealt to threads. The tile has `Rows` rows, each of `Runs` runs.
template <int Rows, int Runs, int Threads, bool Gathered, bool Turned>
struct RunShares {
    static constexpr int stack = !Turned ? 1 : !Gathered && Rows * Runs >= 3 * Threads ? 4 : 2, stacks = Rows / stack;
    // Threads take `near_runs` runs first, then stacks, then further runs.
    static constexpr int near_runs = Gathered ? 1 : hf::min(Turned ? 8 : Threads, Runs & -Runs);
    static constexpr int row_threads = Gathered || Turned ? hf::min(Threads / near_runs, stacks & -stacks) : Threads / near_runs;
    static constexpr int run_threads = Threads / row_threads;
    static constexpr int run_slots = hf::ceil_div(Runs, run_threads), row_slots = hf::ceil_div(stacks, row_threads);

    static HF_DEVICE int own_row() { return threadIdx.x % Threads / near_runs % row_threads * stack; }
    static HF_DEVICE int own_run() {
        return threadIdx.x % near_runs + threadIdx.x % Threads / (near_runs * row_threads) * near_runs;
    }
};

// With ONE_TAP_STAGES the window's channels are a multiple of TILE_K, so each stage is whole and lies within one tap.
//
// `DepthStride` is the distance in the tensor between any two neighbouring depths, or 0 if there is no such one.
template <Role Of, AxisName LineAxis, AxisName DepthAxis, class Tile, int Threads, int Width, bool Gathered,
          INDEX DepthStride, int Woven = 1>
struct Loader {
    static constexpr bool along_lines = Tile::line_major || Tile::turned;
    static constexpr int tile_lines = Tile::lines, tile_depth = TILE_K;
    using Shares = RunShares<along_lines ? tile_depth : tile_lines, (along_lines ? tile_lines : tile_depth) / Width, Threads,
                             Gathered, Tile::turned>;
    static constexpr int stack = Shares::stack;
    static constexpr int line_slots = along_lines ? Shares::run_slots : Shares::row_slots;
    static constexpr int depth_slots = along_lines ? Shares::row_slots : Shares::run_slots;
    static constexpr int line_step = along_lines ? Shares::run_threads * Width : Shares::row_threads;
    static constexpr int depth_step = along_lines ? Shares::row_threads * stack : Shares::run_threads * Width;

    using Move = hf::Either<Gathered, hf::Gather<T, Width>, hf::Copy<T, Width>>;
    using Source = hf::Readable<T, BUFFERED>;

    Source data;
    int own_line, own_depth;
    Place lines[line_slots];
    Move copies[depth_slots][line_slots][stack];

    HF_DEVICE Loader(const Shape& shape, const T* tensor, int group, int first_line) {
        data = hf::readable<BUFFERED>(tensor + group * shape.of<Of>().group);
        own_line = along_lines ? Shares::own_run() * Width : Shares::own_row();
        own_depth = along_lines ? Shares::own_row() : Shares::own_run() * Width;
        if (!along_lines && Shares::near_runs == 1 && Shares::row_threads % HF_WAVE == 0) own_depth = hf::uniform(own_depth);
        // Lines past the end repeat the last one: their sums are never written.
        const int last = (shape.count<LineAxis>() - 1) / (along_lines ? Width : 1) * (along_lines ? Width : 1);
        HF_UNROLL for (int i = 0; i < line_slots; ++i)
            lines[i] = shape.place<Of, LineAxis>(hf::min(first_line + source_line(own_line + i * line_step), last));
    }

    // Four waves that each own 16 x Woven neighbouring lines find them in LDS 16 at a time, taking turns.
    static HF_DEVICE int source_line(unsigned line) {
        if (Woven == 1) return line;
        const unsigned turn = line / 64;
        return (turn / Woven * 4 + line / 16 % 4) * (16 * Woven) + turn % Woven * 16 + line % 16;
    }

    HF_DEVICE void start(const Shape& shape, T* tile, int first_depth) {
        const int count = shape.count<DepthAxis>();
        const bool whole_tiles = ONE_TAP_STAGES || (!DYNAMIC && !PHASED && count % tile_depth == 0);
        HF_UNROLL for (int k = 0; k < depth_slots; ++k) {
            HF_UNROLL for (int level = 0; level < stack; ++level) {
                const int within = own_depth + k * depth_step;
                const Place depth = depth_place(shape, first_depth, within, level);
                const bool exists = whole_tiles || first_depth + within + level < count;
                HF_UNROLL for (int i = 0; i < line_slots; ++i) {
                    if (!BUFFERED && !has_slot(i, k)) continue;
                    const bool wanted = exists & has_slot(i, k) & (Of != Image || shape.in_image(lines[i], depth));
                    const Source from = data + (lines[i].offset + depth.offset);
                    if constexpr (Gathered) gather(shape, copies[k][i][level], from, wanted, along_lines ? lines[i] : depth);
                    else copies[k][i][level].start(slot(tile, i, k), from, wanted);
                }
            }
        }
    }

    HF_DEVICE void finish(T* tile) const {
        HF_UNROLL for (int k = 0; k < depth_slots; ++k) {
            HF_UNROLL for (int i = 0; i < line_slots; ++i) {
                if (BUFFERED && !all_have_slot(i, k)) {
                    HF_UNROLL for (int level = 0; level < stack; ++level) copies[k][i][level].arrive();
                }
                if (!has_slot(i, k)) continue;
                if constexpr (Tile::turned) store_turned(tile, i, k);
                else copies[k][i][0].finish(slot(tile, i, k));
            }
        }
    }

private:
    // The place of depth `first + within + level`. Where the shape allows, neighbouring depths share their
    // divisions: those of a whole stage, which all lanes then share too, or those of a stack.
    static HF_DEVICE Place depth_place(const Shape& shape, int first, int within, int level) {
        if constexpr (DepthStride != 0) return {(first + within + level) * DepthStride, Width, {}};
        const int radix = DYNAMIC ? 1 : shape.fastest_radix<DepthAxis>();
        if (ONE_TAP_STAGES || radix % tile_depth == 0) return shape.place<Of, DepthAxis>(first, within + level);
        const int together = hf::min(stack, radix & -radix);
        return shape.place<Of, DepthAxis>(first + within + level / together * together, level % together);
    }

    HF_DEVICE void gather(const Shape& shape, Move& run, Source from, bool wanted, const Place& place) {
        constexpr bool of_channels = (along_lines ? LineAxis : DepthAxis) == Channel;
        const INDEX stride = of_channels && Of == Filter ? shape.of<Of>().outer : shape.of<Of>().channel;
        const int channels = of_channels ? shape.channels : shape.window.fastest;
        // Only the last run of the channels can be short, and it has its first `channels % Width` elements.
        HF_UNROLL for (int e = 0; e < Width; ++e) {
            const bool exists = (ONE_TAP_STAGES && !of_channels) || (!DYNAMIC && e <= (channels - 1) % Width) || e < place.room;
            run.start(e, from, e * stride, wanted & exists);
        }
    }

    HF_DEVICE void store_turned(T* tile, int i, int k) const {
        HF_UNROLL for (int e = 0; e < Width; ++e) {
            hf::Vec<hf::u32, stack / 2> pairs;
            HF_UNROLL for (int j = 0; j < stack / 2; ++j) pairs[j] = copies[k][i][2 * j].paired_with(copies[k][i][2 * j + 1], e);
            hf::store(reinterpret_cast<hf::u32*>(slot(tile, i, k, e)), pairs);
        }
    }

    static HF_DEVICE bool all_have_slot(int i, int k) {
        return (i + 1) * line_step <= tile_lines && (k + 1) * depth_step <= tile_depth;
    }

    HF_DEVICE bool has_slot(int i, int k) const {
        return ((i + 1) * line_step <= tile_lines || own_line + i * line_step < tile_lines) &&
               ((k + 1) * depth_step <= tile_depth || own_depth + k * depth_step < tile_depth);
    }

    HF_DEVICE T* slot(T* tile, int i, int k, int more_lines = 0) const {
        return tile + Tile::index(own_line, own_depth, i * line_step + more_lines, k * depth_step);
    }
};
