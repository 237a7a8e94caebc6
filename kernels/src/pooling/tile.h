// One thread's tile of targets, VECTOR channels deep, in registers. Each source is loaded once, a row at a time. A row
// is pooled along its width first, so overlapping windows share that work. The memory may be global or LDS.
#include "axis.h"

// The most pixels of a row that one aligned access can move, if the row and its tiles are multiples of these lengths.
HF_DEVICE constexpr int widest_run(int row, int step) {
    int pixels = INNER == VECTOR ? chunk / VECTOR : 1;
    while (row % pixels || step % pixels) pixels /= 2;
    return pixels;
}

HF_DEVICE constexpr int source_run(int source) {
    int pixels = widest_run(W::sources, W::step);
    while ((W::first + source) % pixels || pixels / 2 >= W::span - source) pixels /= 2;
    return pixels;
}

struct Tile {
    int d, h, w;                       // its number along each axis
    int source_origin, target_origin;  // where its image and channel start, from the pointers given

    template <int Source = 0, class Value, class Elem>
    HF_DEVICE void load_row(Value (&row)[W::span][VECTOR], const Elem* from, int row_d, int row_h, Elem fill) const {
        if constexpr (Source < W::span) {
            constexpr int pixels = source_run(Source);
            const bool wanted = D::has_source(d, row_d) & H::has_source(h, row_h) & W::has_source(w, Source);
            const int corner = (D::source_at(d, 0) * H::sources + H::source_at(h, 0)) * W::sources + W::source_at(w, 0);
            const int further = (row_d * H::sources + row_h) * W::sources + Source;
            const Elem* at = from + (source_origin + corner * INNER) + further * INNER;
            const auto values = hf::convert<Value>(load_or<pixels * VECTOR, READ_ONCE>(wanted, at, fill));
            HF_UNROLL for (int i = 0; i < pixels * VECTOR; ++i)
                if (Source + i / VECTOR < W::span) row[Source + i / VECTOR][i % VECTOR] = values[i];
            load_row<Source + pixels>(row, from, row_d, row_h, fill);
        }
    }

    // Stores `value(d, h, w, channel)` for each of the tile's targets.
    template <class Value, class Elem, class Getter>
    HF_DEVICE void store(Elem* to, Getter value) const {
        constexpr int pixels = widest_run(W::targets, W::tile);
        const int corner = (d * D::tile * H::targets + h * H::tile) * W::targets + w * W::tile;
        HF_UNROLL for (int td = 0; td < D::tile; ++td)
            HF_UNROLL for (int th = 0; th < H::tile; ++th)
                HF_UNROLL for (int tw = 0; tw < W::tile; tw += pixels) {
                    Vec<Value, pixels * VECTOR> values;
                    HF_UNROLL for (int i = 0; i < pixels * VECTOR; ++i)
                        values[i] = value(td, th, tw + i / VECTOR, i % VECTOR);
                    const int further = (td * H::targets + th) * W::targets + tw;
                    if (D::has_target(d, td) & H::has_target(h, th) & W::has_target(w, tw))
                        hf::store(to + (target_origin + corner * INNER) + further * INNER, hf::convert<Elem>(values));
                }
    }

    // Calls `visit(d, h)` for each of the tile's target rows that a source row bears on.
    template <class Visitor>
    static HF_DEVICE void for_rows_met(int row_d, int row_h, Visitor visit) {
        HF_UNROLL for (int td = 0; td < D::tile; ++td)
            HF_UNROLL for (int th = 0; th < H::tile; ++th)
                if (D::meet(td, row_d) && H::meet(th, row_h)) visit(td, th);
    }

    HF_DEVICE void forward(const T* x, T* y, INDEX* indices) const {
        Partial<int> best[D::tile][H::tile][W::tile][VECTOR];
        HF_UNROLL for (int rows = 0; rows < D::span * H::span; ++rows) {
            const int row_d = rows / H::span, row_h = rows % H::span;
            float row[W::span][VECTOR];
            load_row(row, x, row_d, row_h, neutral_element());
            HF_UNROLL for (int i = 0; i < W::tile * VECTOR; ++i) {
                const int tw = i / VECTOR, c = i % VECTOR, left = -W::tap(tw, 0);
                Partial<int> along{row[left][c], 0};
                HF_UNROLL for (int tap = 1; tap < W::window; ++tap) along.append(row[left + tap][c], tap);
                for_rows_met(row_d, row_h, [&](int td, int th) {
                    const int tap_d = D::tap(td, row_d), tap_h = H::tap(th, row_h);
                    if (tap_d == 0 && tap_h == 0) best[td][th][tw][c] = along;
                    else best[td][th][tw][c].append(along.value, place(tap_d, tap_h, along.place));
                });
            }
        }
        const int top_d = d * D::tile, top_h = h * H::tile, top_w = w * W::tile;
        store<float>(y, [&](int td, int th, int tw, int c) {
            const float value = best[td][th][tw][c].value;
            return IS_MAX ? value : value * average_weight(top_d + td, top_h + th, top_w + tw);
        });
        if constexpr (saves_indices)
            store<INDEX>(indices, [&](int td, int th, int tw, int c) {
                return index_of(best[td][th][tw][c].place, top_d + td, top_h + th, top_w + tw);
            });
    }

    using Sums = float[D::tile][H::tile][W::tile][VECTOR];

    HF_DEVICE void spread_average(Sums& sums, const float (&row)[W::span][VECTOR], int row_d, int row_h) const {
        const float weight = D::weight(D::source_at(d, row_d)) * H::weight(H::source_at(h, row_h));
        HF_UNROLL for (int i = 0; i < W::tile * VECTOR; ++i) {
            const int tw = i / VECTOR, c = i % VECTOR;
            float along = 0.0f;
            HF_UNROLL for (int source = 0; source < W::span; ++source)
                if (W::meet(tw, source)) along += row[source][c] * W::weight(W::source_at(w, source));
            for_rows_met(row_d, row_h, [&](int td, int th) { sums[td][th][tw][c] += along * weight; });
        }
    }

    HF_DEVICE void route_to_winners(
        Sums& sums, const float (&row)[W::span][VECTOR], const INDEX* indices, int row_d, int row_h) const {
        int winners[W::span][VECTOR];
        load_row(winners, indices, row_d, row_h, INDEX(0));
        const int corner = IMAGE_INDICES ? place(d * D::tile, h * H::tile, w * W::tile) : 0;
        HF_UNROLL for (int i = 0; i < W::tile * W::span; ++i) {
            const int tw = i / W::span, source = i % W::span;
            if (!W::meet(tw, source)) continue;
            for_rows_met(row_d, row_h, [&](int td, int th) {
                const int mine = IMAGE_INDICES ? place(td, th, tw)
                                               : place(D::tap(td, row_d), H::tap(th, row_h), W::tap(tw, source));
                HF_UNROLL for (int c = 0; c < VECTOR; ++c)
                    if (winners[source][c] - corner == mine) sums[td][th][tw][c] += row[source][c];
            });
        }
    }

    HF_DEVICE void backward(const T* dy, T* dx, const INDEX* indices) const {
        Sums sums = {};
        HF_UNROLL for (int rows = 0; rows < D::span * H::span; ++rows) {
            const int row_d = rows / H::span, row_h = rows % H::span;
            float row[W::span][VECTOR];
            load_row(row, dy, row_d, row_h, T{});
            if constexpr (IS_MAX) route_to_winners(sums, row, indices, row_d, row_h);
            else spread_average(sums, row, row_d, row_h);
        }
        store<float>(dx, [&](int td, int th, int tw, int c) { return sums[td][th][tw][c]; });
    }

    HF_DEVICE void pool(const T* source, T* target, INDEX* indices) const {
        if constexpr (BACKWARD) backward(source, target, indices);
        else forward(source, target, indices);
    }
};

// The tile at a flat position, channels fastest. What remains of the position is its image.
template <class Unsigned>
HF_DEVICE Tile peel_tile(Unsigned& flat) {
    Tile tile;
    tile.source_origin = tile.target_origin = peel<channel_vectors>(flat) * VECTOR;
    tile.w = peel<W::tiles>(flat);
    tile.h = peel<H::tiles>(flat);
    tile.d = peel<D::tiles>(flat);
    return tile;
}

constexpr int image_tiles = D::tiles * H::tiles * W::tiles * channel_vectors;
