// Moves one operand's tiles from its tensor to LDS, in runs of `Width` elements along the tile's contiguous axis.
//
// A run is contiguous in the tensor too, or `Gathered`: neighbouring channels of one position, loaded one by one.
// Neighbouring threads then take neighbouring positions, so an NCHW tensor changes its layout on the way.
#include "platform/async_copy.h"
#include "igemm_shape.h"

template <Role Of, AxisName LineAxis, AxisName DepthAxis, class Tile, int Threads, int Width, bool Gathered, int Woven = 1>
struct Loader {
    static constexpr bool along_lines = Tile::line_major;
    static constexpr int runs = Tile::columns / Width, rows = Tile::rows;
    static constexpr int run_threads =
        Gathered ? Threads / hf::min(Threads, rows & -rows) : hf::min(Threads, runs & -runs);
    static constexpr int row_threads = Threads / run_threads;
    static constexpr int run_slots = hf::ceil_div(runs, run_threads), row_slots = hf::ceil_div(rows, row_threads);
    static constexpr int line_slots = along_lines ? run_slots : row_slots, depth_slots = along_lines ? row_slots : run_slots;
    static constexpr int line_step = along_lines ? run_threads * Width : row_threads;
    static constexpr int depth_step = along_lines ? row_threads : run_threads * Width;
    static constexpr int tile_lines = along_lines ? Tile::columns : rows, tile_depth = along_lines ? rows : Tile::columns;

    using Move = hf::Either<Gathered, hf::Gather<T, Width>, hf::Copy<T, Width>>;

    const T* data;
    int own_line, own_depth;
    Place lines[line_slots];
    Move copies[depth_slots][line_slots];

    HF_DEVICE Loader(const Shape& shape, const T* tensor, int group, int first_line) {
        data = tensor + group * shape.of<Of>().group;
        const int run = Gathered ? threadIdx.x % Threads / row_threads : threadIdx.x % run_threads;
        const int row = Gathered ? threadIdx.x % row_threads : threadIdx.x % Threads / run_threads;
        own_line = along_lines ? run * Width : row;
        own_depth = along_lines ? row : run * Width;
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
        const bool whole_tiles = !DYNAMIC && !PHASED && count % tile_depth == 0;
        HF_UNROLL for (int k = 0; k < depth_slots; ++k) {
            const int index = first_depth + own_depth + k * depth_step;
            const Place depth = shape.place<Of, DepthAxis>(index);
            HF_UNROLL for (int i = 0; i < line_slots; ++i) {
                if (!has_slot(i, k)) continue;
                const bool wanted = (whole_tiles || index < count) & (Of != Image || shape.in_image(lines[i], depth));
                const T* from = data + (lines[i].offset + depth.offset);
                if constexpr (Gathered) gather(shape, copies[k][i], from, wanted, along_lines ? lines[i] : depth);
                else copies[k][i].start(slot(tile, i, k), from, wanted);
            }
        }
    }

    HF_DEVICE void finish(T* tile) const {
        HF_UNROLL for (int k = 0; k < depth_slots; ++k)
            HF_UNROLL for (int i = 0; i < line_slots; ++i)
                if (has_slot(i, k)) copies[k][i].finish(slot(tile, i, k));
    }

    HF_DEVICE void gather(const Shape& shape, Move& run, const T* from, bool wanted, const Place& place) {
        constexpr bool of_channels = (along_lines ? LineAxis : DepthAxis) == Channel;
        const INDEX stride = of_channels && Of == Filter ? shape.of<Of>().outer : shape.of<Of>().channel;
        const int channels = of_channels ? shape.channels : shape.window.fastest;
        // Only the last run of the channels can be short, and it has its first `channels % Width` elements.
        HF_UNROLL for (int e = 0; e < Width; ++e) {
            const bool exists = (!DYNAMIC && e <= (channels - 1) % Width) || e < place.room;
            run.start(e, from + e * stride, wanted & exists);
        }
    }

    HF_DEVICE bool has_slot(int i, int k) const {
        return ((i + 1) * line_step <= tile_lines || own_line + i * line_step < tile_lines) &&
               ((k + 1) * depth_step <= tile_depth || own_depth + k * depth_step < tile_depth);
    }

    HF_DEVICE T* slot(T* tile, int i, int k) const {
        return tile + Tile::index(own_line, own_depth, i * line_step, k * depth_step);
    }
};
