// Moves a box of a 5-axis tensor between global memory and LDS in 16-byte chunks, whatever its layout and
// however odd its lengths.
//
// A box is a set of runs: stretches that are contiguous in the tensor. Each element's LDS address equals its global
// address modulo 16 bytes, so an aligned chunk on one side is aligned on the other, even where a run starts mid-chunk.
// Padding arrives as zeros only where `Box::holds_padding` says so. Elsewhere readers mask it.
//
// Build parameters: T, INDEX, THREADS and BUFFERED.
#include "platform/async_copy.h"

using Index = INDEX;
enum { N, C, D, H, W, AXES };
constexpr int CHUNK = 16 / sizeof(T);

// Constants by axis. As an array, they would keep a copy on the stack.
template <class Number>
struct PerAxis {
    Number n, c, d, h, w;
    HF_DEVICE constexpr Number operator[](int axis) const {
        return axis == N ? n : axis == C ? c : axis == D ? d : axis == H ? h : w;
    }
};

// Laid out by `Box` in solvers/common/box.py, which describes the fields.
struct Box {
    Index span;
    PerAxis<Index> stride;
    PerAxis<int> length, extent, pitch, whole, order, count;
    int run, even, sweep_axis, sweep, vector_c, vector_w;

    HF_DEVICE constexpr bool holds_padding(int axis) const { return even && !whole[axis]; }
};

struct Point { int at[AXES]; };

// Things that are numbered: how many there are along each axis, and the axes from fastest to slowest.
struct Spread {
    PerAxis<int> count, order;

    HF_DEVICE constexpr int total() const { return count.n * count.c * count.d * count.h * count.w; }

    HF_DEVICE constexpr Spread with(int axis, int number) const {
        const auto at = [&](int other) { return other == axis ? number : count[other]; };
        return {{at(N), at(C), at(D), at(H), at(W)}, order};
    }

    HF_DEVICE Point locate(unsigned index) const {
        Point point = {};
        HF_UNROLL for (int rank = 0; rank < AXES; ++rank) {
            HF_UNROLL for (int axis = 0; axis < AXES; ++axis)
                if (axis == order[rank]) point.at[axis] = index % count[axis];
            index /= count[order[rank]];
        }
        return point;
    }
};

struct Chunk {
    Index global;
    int lds;
    int from, to;  // the elements that belong to both the box and the tensor: none, if from >= to
    bool in_box, wanted;
};

// One block's box. `Shape::box()` describes it.
template <class Shape>
struct Staged {
    Point origin;
    Index corner;
    T* image;

    HF_DEVICE Staged(T* lds, const Point& start) : origin(start), corner(0) {
        constexpr Box box = Shape::box();
        HF_UNROLL for (int axis = 0; axis < AXES; ++axis) {
            if (box.whole[axis]) origin.at[axis] = 0;
            corner += origin.at[axis] * box.stride[axis];
        }
        image = lds + (box.even ? 0 : int(corner) & (CHUNK - 1));
    }

    // Where an element of the tensor lies in LDS.
    HF_DEVICE T* at(const Point& point) const {
        constexpr Box box = Shape::box();
        int offset = 0;
        HF_UNROLL for (int axis = 0; axis < AXES; ++axis)
            offset += (point.at[axis] - origin.at[axis]) * box.pitch[axis];
        return image + offset;
    }

    // Starts copying the box in. It has arrived after a commit, a wait and a barrier.
    HF_DEVICE void fetch(const T* __restrict__ tensor) const {
        for_each_sweep([&](const Chunk* chunks) {
            constexpr Box box = Shape::box();
            bool full[box.sweep], written[box.sweep];
            HF_UNROLL for (int i = 0; i < box.sweep; ++i) {
                full[i] = chunks[i].wanted && (box.span % CHUNK == 0 || chunks[i].global + CHUNK <= box.span);
                written[i] = box.even ? chunks[i].in_box : full[i];
            }
            hf::Copy<T, CHUNK> copies[box.sweep];
            HF_UNROLL for (int i = 0; i < box.sweep; ++i)
                if (written[i]) copies[i].start(image + chunks[i].lds, tensor + chunks[i].global, full[i] || !box.even);
            HF_UNROLL for (int i = 0; i < box.sweep; ++i)
                if (written[i]) copies[i].finish(image + chunks[i].lds);
            HF_UNROLL for (int i = 0; i < box.sweep; ++i)
                if (chunks[i].wanted && !full[i])
                    copy_part(image + chunks[i].lds, tensor + chunks[i].global, chunks[i]);
        });
    }

    // The same, and then `next`. With BUFFERED, a box that fits the registers waits in them during `next`, whose loads
    // then share its trip to memory.
    template <class Next>
    HF_DEVICE void fetch(const T* __restrict__ tensor, Next next) const {
        constexpr int most_held_chunks = 16;
        if constexpr (BUFFERED && rounds() * Shape::box().sweep <= most_held_chunks) {
            fetch_around<0>(tensor, next);
        } else {
            fetch(tensor);
            next();
        }
    }

    HF_DEVICE void flush(T* __restrict__ tensor) const {
        for_each_sweep([&](const Chunk* chunks) {
            constexpr Box box = Shape::box();
            HF_UNROLL for (int i = 0; i < box.sweep; ++i) {
                const Chunk& chunk = chunks[i];
                if (!chunk.wanted) continue;
                if (box.even || (chunk.from <= 0 && chunk.to >= CHUNK))
                    hf::store(tensor + chunk.global, hf::load<CHUNK>(image + chunk.lds));
                else copy_part(tensor + chunk.global, image + chunk.lds, chunk);
            }
        });
    }

private:
    static HF_DEVICE constexpr Spread sweeps() {
        constexpr Box box = Shape::box();
        return Spread{box.count, box.order}.with(box.sweep_axis, hf::ceil_div(box.count[box.sweep_axis], box.sweep));
    }
    static HF_DEVICE constexpr int rounds() { return hf::ceil_div(sweeps().total(), THREADS); }

    // Starts this round's copies and those of the later ones, calls `next`, and finishes them.
    template <int Round, class Next>
    HF_DEVICE void fetch_around(const T* __restrict__ tensor, Next next) const {
        for_each_sweep<Round>([&](const Chunk* chunks) {
            constexpr Box box = Shape::box();
            const bool has = Round * THREADS + threadIdx.x % THREADS < sweeps().total();
            bool full[box.sweep];
            hf::Copy<T, CHUNK> copies[box.sweep];
            HF_UNROLL for (int i = 0; i < box.sweep; ++i) {
                full[i] = has && chunks[i].wanted && (box.span % CHUNK == 0 || chunks[i].global + CHUNK <= box.span);
                copies[i].start(image + chunks[i].lds, hf::readable<BUFFERED>(tensor) + chunks[i].global, full[i]);
            }
            if constexpr (Round + 1 < rounds()) fetch_around<Round + 1>(tensor, next);
            else next();
            HF_UNROLL for (int i = 0; i < box.sweep; ++i) {
                copies[i].arrive();
                if (box.even ? has && chunks[i].in_box : full[i]) copies[i].finish(image + chunks[i].lds);
                if (has && chunks[i].wanted && !full[i]) copy_part(image + chunks[i].lds, tensor + chunks[i].global, chunks[i]);
            }
        });
    }

    static HF_DEVICE void copy_part(T* to, const T* from, const Chunk& chunk) {
        HF_UNROLL for (int i = 0; i < CHUNK; ++i)
            if (i >= chunk.from && i < chunk.to) to[i] = from[i];
    }

    // Shares the chunks among the block's threads. A thread takes several along one axis, so that it divides only once.
    // Given a `Round`, each thread visits its one sweep of that round, even if that is past the last.
    template <int Round = -1, class Visit>
    HF_DEVICE void for_each_sweep(Visit visit) const {
        constexpr Box box = Shape::box();
        constexpr Spread sweeps = Staged::sweeps();
        constexpr int swept = box.count[box.sweep_axis], gap = sweeps.count[box.sweep_axis];
        constexpr int unit = box.stride[box.run];
        const int begin = hf::max(0, -origin.at[box.run]) * unit;
        const int end = hf::min(box.extent[box.run], box.length[box.run] - origin.at[box.run]) * unit;

        HF_NO_UNROLL for (unsigned item = Round < 0 ? threadIdx.x : Round * THREADS + threadIdx.x % THREADS;
                          Round >= 0 || item < sweeps.total(); item += THREADS) {
            const Point first = sweeps.locate(item);
            Chunk chunks[box.sweep];
            HF_UNROLL for (int i = 0; i < box.sweep; ++i) {
                Point place = first;
                place.at[box.sweep_axis] += i * gap;
                const bool in_box = (i + 1) * gap <= swept || place.at[box.sweep_axis] < swept;
                Chunk chunk{corner, 0, 0, 0, in_box, in_box};
                HF_UNROLL for (int axis = 0; axis < AXES; ++axis) {
                    if (axis == box.run) continue;
                    chunk.global += place.at[axis] * box.stride[axis];
                    chunk.lds += place.at[axis] * box.pitch[axis];
                    if (!box.whole[axis]) chunk.wanted &= unsigned(origin.at[axis] + place.at[axis]) < box.length[axis];
                }
                const int along = place.at[box.run] * CHUNK - (box.even ? 0 : int(chunk.global) & (CHUNK - 1));
                chunk.global += along;
                chunk.lds += along;
                chunk.from = begin - along;
                chunk.to = end - along;
                if (!box.even || !box.whole[box.run]) chunk.wanted &= chunk.from < CHUNK && chunk.to > 0 && begin < end;
                chunks[i] = chunk;
            }
            visit(chunks);
            if constexpr (Round >= 0) return;
        }
    }
};
