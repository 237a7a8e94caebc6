// Reduction. `lanes` threads share each result, and blockIdx.y picks a slice of `per_slice` items of it.
//
// A dynamic program holds every kernel, so that one binary serves all shapes. A static one holds the kernel for its
// LAYOUT, with LANES built in. VECTOR elements move in one access, and each thread has UNROLL accesses in flight for
// each of its OUTPUTS results. STREAM marks x as read only once.
#include "shape.h"
#include "merge.h"
#include "ops.h"

#define ROWS 0
#define COLUMNS 1
#define STRIDED 2

// The strides of kept axes are in x and y, and those of reduced axes are in x and in the index.
constexpr int in_x = 0, in_y = 1, in_index = 1;
static_assert(OUTPUTS == 1 || LANES <= HF_WAVE, "a thread's results would share one place in LDS");

#define REDUCE_KERNEL(name, Element, Shape)                                                                     \
    HF_KERNEL(name, THREADS, const Element* __restrict__ x, Y* y, int* indices, State* partials, Acc alpha,     \
              Acc beta, Index count, Index per_slice, int given_lanes, Shape given)

#if !STATIC || LAYOUT == ROWS
// The contiguous axis is reduced. An item is one vector of one row.
struct RowShape {
    Index outputs, items, length, index_stride, ragged;
    Length vectors;
    Axes<3, 2> kept;
    Axes<2, 2> rows;
};

HF_DEVICE State fold_vector(Loaded<X, VECTOR> loaded, Window<VECTOR> window, Index index, Index index_stride) {
    const auto values = loaded.as<Acc>();
    State state = identity();
    if (window.full()) {
        state = lift(values[0], 0);
        HF_UNROLL for (int e = 1; e < VECTOR; ++e) state = merge_ordered(state, lift(values[e], e * index_stride));
    } else {
        HF_UNROLL for (int e = 0; e < VECTOR; ++e)
            state = merge(state, window.has(e) ? lift(values[e], e * index_stride) : identity());
    }
    return lift(state, index);
}

REDUCE_KERNEL(reduce_rows, X, RowShape) {
    SHAPE_OF(RowShape, given);
    const int lanes = STATIC ? LANES : given_lanes, groups = (STATIC ? THREADS : blockDim.x) / lanes;
    const int lane = threadIdx.x & (lanes - 1);
    const Index first_output = block_number() * groups * OUTPUTS + threadIdx.x / lanes;
    const Index begin = SPLIT ? blockIdx.y * per_slice : 0;
    const Index end = SPLIT ? hf::min(begin + per_slice, shape.items) : shape.items;

    Offsets<2> kept[OUTPUTS];
    State states[OUTPUTS];
    HF_UNROLL for (int o = 0; o < OUTPUTS; ++o) {
        kept[o] = shape.kept.locate(hf::min(first_output + o * groups, shape.outputs - 1));
        states[o] = identity();
    }
    HF_NO_UNROLL for (Index first = begin; first < end; first += lanes * UNROLL) {
        Loaded<X, VECTOR> loaded[OUTPUTS][UNROLL];
        Window<VECTOR> windows[OUTPUTS][UNROLL];
        Index index[OUTPUTS][UNROLL];
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const Index item = hf::min(first + u * lanes + lane, end - 1);
            const Index row = STATIC && shape.vectors.value == shape.items ? 0 : shape.vectors.divide(item);
            const auto at = shape.rows.locate(row);
            HF_UNROLL for (int o = 0; o < OUTPUTS; ++o) {
                const Index start = kept[o].in[in_x] + at.in[in_x];
                auto& window = windows[o][u];
                window = window.of_row(start, shape.length, item - row * shape.vectors.value, shape.ragged);
                index[o][u] = at.in[in_index] + (window.offset - start) * shape.index_stride;
                loaded[o][u].load_if<STREAM>((first + u * lanes + lane < end) & window.any(), x + window.offset);
            }
        }
        // A batch is summed on its own first, which keeps a long sum accurate.
        HF_UNROLL for (int o = 0; o < OUTPUTS; ++o) {
            State batch = identity();
            HF_UNROLL for (int u = 0; u < UNROLL; ++u)
                if ((first + u * lanes + lane < end) & windows[o][u].any())
                    batch = merge(batch, fold_vector(loaded[o][u], windows[o][u], index[o][u], shape.index_stride));
            states[o] = merge(states[o], batch);
        }
    }
    const Sink sink{y, indices, partials, alpha, beta, count};
    HF_UNROLL for (int o = 0; o < OUTPUTS; ++o) {
        const State state = merge_lanes(states[o], lanes, hf::lds<State>());
        const Index output = first_output + o * groups;
        if (lane == 0 && output < shape.outputs) sink.put(state, output, shape.outputs, kept[o].in[in_y]);
    }
}
#endif

// Neighbouring threads take neighbouring results, a vector of them each. An item is one position on the reduced axes.
//
// Rows that are not a whole number of vectors are read several at a time, as one longer row. Then the first `tail`
// results have one more item, in the incomplete row at the end.
template <int Most>
struct ColumnShape {
    Index outputs, items, tail;
    Axes<Most, 2> kept, reduced;
};

template <int Count, int Unroll, class Element, class Shape>
HF_DEVICE void reduce_down(const Element* x, const Sink& sink, const Shape& shape, Index begin, Index end, int threads,
                           int lanes) {
    constexpr bool finishing = hf::same<Element, State>;
    const int across = threads / lanes, lane = threadIdx.x / across, width = across * Count;
    const Index first_output = block_number() * width, output = first_output + threadIdx.x % across * Count;
    States<State, Count> states;
    HF_UNROLL for (int e = 0; e < Count; ++e) states.at[e] = identity();

    if (output < shape.outputs) {
        x += shape.kept.locate(output).in[in_x];
        HF_NO_UNROLL for (Index first = begin; first < end; first += lanes * Unroll) {
            hf::Either<finishing, State, Loaded<X, Count>> loaded[Unroll];
            Index index[Unroll];
            HF_UNROLL for (int u = 0; u < Unroll; ++u) {
                const Index item = first + u * lanes + lane;
                const auto at = shape.reduced.locate(hf::min(item, end - 1));
                index[u] = at.in[in_index];
                if constexpr (finishing) loaded[u] = x[at.in[in_x]];
                else loaded[u].template load_if<STREAM>(item < end, x + at.in[in_x]);
            }
            State batch[Count];
            HF_UNROLL for (int e = 0; e < Count; ++e) batch[e] = INDICES ? states.at[e] : identity();
            HF_UNROLL for (int u = 0; u < Unroll; ++u) {
                if (first + u * lanes + lane >= end) continue;
                if constexpr (finishing) {
                    batch[0] = merge(batch[0], lift(loaded[u], index[u]));
                } else {
                    const auto values = loaded[u].template as<Acc>();
                    HF_UNROLL for (int e = 0; e < Count; ++e) batch[e] = merge(batch[e], lift(values[e], index[u]));
                }
            }
            HF_UNROLL for (int e = 0; e < Count; ++e) states.at[e] = INDICES ? batch[e] : merge(states.at[e], batch[e]);
        }
        if constexpr (Count > 1) {
            if (shape.tail && lane == 0 && blockIdx.y == 0) {
                const auto at = shape.reduced.locate(shape.items);
                HF_UNROLL for (int e = 0; e < Count; ++e)
                    if (output + e < shape.tail)
                        states.at[e] = merge(states.at[e], lift(hf::convert<Acc>(x[at.in[in_x] + e]), at.in[in_index]));
            }
        }
    }
    hf::lds<States<State, Count>>()[threadIdx.x] = states;
    merge_table(hf::lds<State>(), lanes, width);
    HF_NO_UNROLL for (int i = threadIdx.x; i < width && first_output + i < shape.outputs; i += threads)
        sink.put(hf::lds<State>()[i], first_output + i, shape.outputs, shape.kept.locate(first_output + i).in[in_y]);
}

#define COLUMN_KERNEL(name, Shape, elements)                                                                       \
    REDUCE_KERNEL(name, X, Shape) {                                                                                \
        SHAPE_OF(Shape, given);                                                                                    \
        const Index begin = SPLIT ? blockIdx.y * per_slice : 0;                                                    \
        const Index end = SPLIT ? hf::min(begin + per_slice, shape.items) : shape.items;                           \
        reduce_down<elements, UNROLL>(x, {y, indices, partials, alpha, beta, count}, shape, begin, end,            \
                                      STATIC ? THREADS : blockDim.x, STATIC ? LANES : given_lanes);                \
    }

#if !STATIC || LAYOUT == COLUMNS
COLUMN_KERNEL(reduce_columns, ColumnShape<3>, VECTOR)
#endif

#if !STATIC || LAYOUT == STRIDED
COLUMN_KERNEL(reduce_strided, ColumnShape<MOST_AXES>, 1)
#endif

#if SPLIT
// The second launch of a split: it reduces the partial results.
REDUCE_KERNEL(reduce_partials, State, ColumnShape<MOST_AXES>) {
    const Sink sink{y, indices, partials, alpha, beta, count};
    reduce_down<1, 4>(x, sink, given, 0, given.items, blockDim.x, given_lanes);
}
#endif
