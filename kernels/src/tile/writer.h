// Writes a wave's sums to a tensor. They pass through LDS, 16 rows at a time, so that neighbouring lanes store
// neighbouring runs of `Width` elements whichever way the tensor is contiguous: along M, the first operand's rows, or N.
// A residual comes the same way in reverse, so that the epilogue meets it in fp32, where the sums are.
#include "conv/epilogue.h"
#include "product.h"

template <int Value>
struct Constant { static constexpr int value = Value; };

// A loop that is always unrolled. LLVM leaves a long one rolled up, and then keeps the sums that it indexes in scratch.
template <int Count, int Next = 0, class Body>
HF_DEVICE void for_each_constant(Body body) {
    body(Constant<Next>{});
    if constexpr (Next + 1 < Count) for_each_constant<Count, Next + 1>(body);
}

// M's or N's part of an element's offset, and whether the tensor reaches that far.
template <class Offset>
struct Spot {
    Offset offset;
    bool inside;
};

// Where the runs of a wave's sums go. `first(i)` and `second(j)` give the `Spot` along M and N.
// `Interleaved` layers of sums alternate along M: row i of the l-th is first(i * Interleaved + l).
template <class Sums, bool AlongFirst, int Width, int Interleaved, class FirstSpot, class SecondSpot>
struct SumsWriter {
    using Op = typename Sums::Op;
    static constexpr int length = 16 * (AlongFirst ? Sums::rows * Interleaved : Sums::columns), runs = length / Width;
    static constexpr int parts = AlongFirst ? Sums::columns : Sums::rows * Interleaved, pitch = length + 16 / sizeof(T);
    static constexpr int turns = (16 * runs + HF_WAVE - 1) / HF_WAVE, run = AlongFirst ? 1 : Op::run;
    FirstSpot first;
    SecondSpot second;

    // Calls visit(turn, place in the strip, offset in the tensor, whether it exists) for this lane's runs of a part.
    template <class Visit>
    HF_DEVICE void for_each_run(int part, Visit visit) const {
        // A persistent block has no registers to keep these places from tile to tile.
        const int lane = PERSISTENT_TILES ? int(hf::opaque(hf::lane()) % HF_WAVE) : hf::lane();
        HF_UNROLL for (int turn = 0; turn < turns; ++turn) {
            const unsigned item = turn * HF_WAVE + lane, across = item / runs, along = item % runs * Width;
            const auto a = first(AlongFirst ? along : (part / Interleaved * 16 + across) * Interleaved + part % Interleaved);
            const auto b = second(AlongFirst ? part * 16 + across : along);
            visit(turn, across * pitch + along, a.offset + b.offset, across < 16 && a.inside && b.inside);
        }
    }

    // A lane's runs of the residual. Those of so many parts `ahead` are on their way while a part is written.
    struct Residuals { hf::Vec<T, Width> runs[parts][turns]; };
    static constexpr int part_registers = turns * hf::ceil_div<int>(Width * sizeof(T), 4);
    static constexpr int ahead = hf::min(parts, hf::max(1, 32 / part_registers));

    HF_DEVICE void load_residual(Residuals& residuals, int part, const Epilogue& epilogue) const {
        for_each_run(part, [&](int turn, int, auto offset, bool inside) {
            residuals.runs[part][turn] = epilogue.residual_at<Width>(offset, inside);
        });
    }

    template <int Parts>
    HF_DEVICE void load_residuals(Residuals& residuals, const Epilogue& epilogue) const {
        HF_UNROLL for (int part = 0; part < Parts * Epilogue::has_residual; ++part) load_residual(residuals, part, epilogue);
    }

    // Asks the cache for the residual, before the product ends. `Together` elements at a time are neighbours in the tensor.
    template <int Together = length>
    HF_DEVICE void prefetch(const Epilogue& epilogue) const {
        if constexpr (Epilogue::has_residual) {
            constexpr int step = hf::min<int>(hf::min(length, Together), 64 / sizeof(T)), steps = (length + step - 1) / step;
            HF_UNROLL for (int done = 0; done < 16 * parts * steps; done += HF_WAVE) {
                const unsigned item = done + hf::lane(), across = item / steps, along = item % steps * step;
                const auto a = first(AlongFirst ? along : across), b = second(AlongFirst ? across : along);
                if (across < 16 * parts && a.inside && b.inside) hf::prefetch(epilogue.residual + (a.offset + b.offset));
            }
        }
    }

    // The terms of a lane's sums in a tile whose N starts at `channel`.
    static HF_DEVICE ChannelTerms<Sums::results> terms_of(const Epilogue& epilogue, int channel, int channels) {
        ChannelTerms<Sums::results> terms;
        HF_UNROLL for (int r = 0; r < Sums::results; r += run) {
            const auto some = epilogue.terms<run, hf::min(run, Width)>(channel + Op::second(r), channels);
            HF_UNROLL for (int i = 0; i < run; ++i) terms.scale[r + i] = some.scale[i], terms.bias[r + i] = some.bias[i];
        }
        return terms;
    }

    // A lane's values of the 16 x 16 tile that starts at a place in the strip, in the order of its sums.
    using Values = hf::Vec<T, Sums::results>;
    static constexpr bool whole_tiles = Op::moves_tiles && (Interleaved == 1 || !AlongFirst);

    static HF_DEVICE int place_of(int r) {
        return AlongFirst ? Op::second(r) * pitch + Op::first(r) * Interleaved : Op::first(r) * pitch + Op::second(r);
    }

    static HF_DEVICE Values load_tile(const T* tile) {
        if constexpr (whole_tiles) return Op::template load_tile<AlongFirst>(tile, pitch);
        Values values;
        HF_UNROLL for (int r = 0; r < Sums::results; r += run) {
            const auto some = hf::load<run>(tile + place_of(r));
            HF_UNROLL for (int i = 0; i < run; ++i) values[r + i] = some[i];
        }
        return values;
    }

    static HF_DEVICE void store_tile(T* tile, const Values& values) {
        if constexpr (whole_tiles) return Op::template store_tile<AlongFirst>(tile, pitch, values);
        HF_UNROLL for (int r = 0; r < Sums::results; r += run) {
            hf::Vec<T, run> some;
            HF_UNROLL for (int i = 0; i < run; ++i) some[i] = values[r + i];
            hf::store(tile + place_of(r), some);
        }
    }

    // Writes the layers from `layer` on. N counts the epilogue's channels, of which `channels` exist.
    // `strips` is LDS with 16 rows for each wave, each as long as a wave's share along the runs and 16 bytes more.
    // With `Loaded`, the caller has loaded all the `residuals`.
    template <bool Loaded>
    HF_DEVICE void write(const Sums& product, int layer, T* strips, T* out, const Epilogue& epilogue, int first_channel,
                         int channels, Residuals& residuals) const {
        constexpr int tiles = length / 16;
        // Where a part's tiles share their terms, there are registers to move them all at once.
        constexpr bool together = whole_tiles && AlongFirst;
        T* strip = strips + hf::wave() * 16 * pitch;
        const auto tile_at = [&](int tile) { return strip + (AlongFirst ? tile / Interleaved * 16 * Interleaved + tile % Interleaved : tile * 16); };
        ChannelTerms<Sums::results> part_terms[parts + 1];
        if (AlongFirst) part_terms[0] = terms_of(epilogue, first_channel, channels);
        if (!Loaded) load_residuals<ahead>(residuals, epilogue);

        for_each_constant<parts>([&](auto number) {
            constexpr int part = decltype(number)::value;
            if (AlongFirst && part + 1 < parts) part_terms[part + 1] = terms_of(epilogue, first_channel + 16 * (part + 1), channels);
            Values values[tiles] = {};
            if constexpr (Epilogue::has_residual) {
                for_each_run(part, [&](int turn, int at, auto, bool inside) {
                    if (inside) hf::store(strip + at, residuals.runs[part][turn]);
                });
                if constexpr (!Loaded && part + ahead < parts) load_residual(residuals, part + ahead, epilogue);
                hf::sync_wave();
                HF_UNROLL for (int tile = 0; tile < tiles * together; ++tile) values[tile] = load_tile(tile_at(tile));
            }
            HF_UNROLL for (int tile = 0; tile < tiles; ++tile) {
                const int turn = (AlongFirst ? tile : part) % Interleaved, row = (AlongFirst ? tile : part) / Interleaved;
                const int column = AlongFirst ? part : tile;
                hf::Vec<float, Sums::results> sums;
                HF_UNROLL for (int r = 0; r < Sums::results; ++r) sums[r] = product.sums[layer + turn][row][column * Sums::results + r];
                if (Epilogue::has_residual && !together) values[tile] = load_tile(tile_at(tile));
                if constexpr (AlongFirst) values[tile] = epilogue.finish(sums, part_terms[part], values[tile]);
                else values[tile] = epilogue.finish(sums, terms_of(epilogue, first_channel + 16 * column, channels), values[tile]);
                if (!together) store_tile(tile_at(tile), values[tile]);
            }
            HF_UNROLL for (int tile = 0; tile < tiles * together; ++tile) store_tile(tile_at(tile), values[tile]);
            hf::sync_wave();
            for_each_run(part, [&](int, int at, auto offset, bool inside) {
                if (inside) hf::store(out + offset, hf::load<Width>(strip + at));
            });
            hf::sync_wave();
        });
    }
};

template <class Sums, bool AlongFirst, int Width, int Interleaved, class FirstSpot, class SecondSpot>
HF_DEVICE auto sums_writer(FirstSpot first, SecondSpot second) {
    return SumsWriter<Sums, AlongFirst, Width, Interleaved, FirstSpot, SecondSpot>{first, second};
}
