// Writes a wave's sums to a tensor. They pass through LDS, 16 rows at a time, so that neighbouring lanes store
// neighbouring runs of `Width` elements whichever way the tensor is contiguous: along M, the first operand's rows, or N.
// A residual comes the same way in reverse, so that the epilogue meets it in fp32, where the sums are.
#include "steps/epilogue.h"
#include "steps/reshaping.h"
#include "steps/statistics.h"
#include "pipeline.h"

// For a gated activation, the two halves of the filter take turns along N, 16 columns at a time. A lane then has both
// sums of each of its outputs.
constexpr int halves = 1 + fused::has_glu, tile_channels = TILE_N / halves;
HF_DEVICE int channel_of_column(unsigned n) { return n / (16 * halves) * 16 + n % 16; }
HF_DEVICE int half_of_column(unsigned n) { return n / 16 % halves; }

// The statistics of one tile. Each wave gathers those of its channels in LDS, from MOMENTS_AT on.
struct TileStatistics {
    static HF_DEVICE fused::Moments* of_row(int wave) { return hf::sole_lds<fused::Moments>() + MOMENTS_AT + wave % WAVES_M * TILE_N; }
    static HF_DEVICE fused::Moments* own() { return of_row(hf::wave()) + own_n(); }

    static HF_DEVICE void start() {
        for (int i = hf::lane(); i < wave_n * fused::has_statistics; i += HF_WAVE) own()[i] = {};
    }

    // Which of 16 neighbouring lanes say that their pixel exists: a bit for each, and above those their count.
    static HF_DEVICE unsigned existing(bool exists) { return hf::wave_sum<16>(exists ? 1u << 16 | 1u << hf::lane() % 16 : 0); }

    static HF_DEVICE void add(fused::Moments& moments, const hf::Vec<T, 16>& pixels, unsigned existing) {
        const auto values = hf::convert<float>(pixels);
        float sum = 0, deviations = 0, squared = 0;
        HF_UNROLL for (int i = 0; i < 16; ++i) sum += existing >> i & 1 ? values[i] : 0;
        const float pivot = moments.pivot(sum * hf::reciprocal(float(hf::max(existing >> 16, 1u))));
        HF_UNROLL for (int i = 0; i < 16; ++i) {
            const float deviation = existing >> i & 1 ? values[i] - pivot : 0;
            deviations += deviation, squared += deviation * deviation;
        }
        moments.add(existing >> 16, pivot, deviations, squared);
    }

    // All of a block's threads call this. It writes the tile's first so many channels, from `partials[first]` on.
    static HF_DEVICE void finish(fused::Moments* partials, hf::i64 first, int channels) {
        if constexpr (fused::has_statistics) hf::sync_lds();
        for (int i = threadIdx.x; i < channels * fused::has_statistics; i += threads) {
            fused::Moments all = of_row(0)[i];
            HF_UNROLL for (int wave = 1; wave < WAVES_M; ++wave) all.merge(of_row(wave)[i]);
            partials[first + i] = all;
        }
    }
};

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
    static constexpr int rows = Sums::rows * Interleaved, columns = Sums::columns / halves;
    static constexpr int length = 16 * (AlongFirst ? rows : columns), runs = length / Width;
    static constexpr int parts = AlongFirst ? columns : rows, pitch = length + 16 / sizeof(T);
    static constexpr int turns = (16 * runs + HF_WAVE - 1) / HF_WAVE, run = AlongFirst ? 1 : Op::run;
    FirstSpot first;
    SecondSpot second;

    // Of a row in the strip, if the parts divide M.
    HF_DEVICE auto first_in(int part, int row) const { return first((part / Interleaved * 16 + row) * Interleaved + part % Interleaved); }

    // Calls visit(turn, place in the strip, offset in the tensor, whether it exists) for this lane's runs of a part.
    template <class Visit>
    HF_DEVICE void for_each_run(int part, Visit visit) const {
        // A persistent block has no registers to keep these places from tile to tile.
        const int lane = PERSISTENT_TILES ? int(hf::opaque(hf::lane()) % HF_WAVE) : hf::lane();
        HF_UNROLL for (int turn = 0; turn < turns; ++turn) {
            const unsigned item = turn * HF_WAVE + lane, across = item / runs, along = item % runs * Width;
            const auto a = AlongFirst ? first(along) : first_in(part, across);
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

    // Adds a part's outputs, as they were rounded, to the tile's statistics. A lane takes 16 pixels of a channel at a time.
    HF_DEVICE void tally(const T* strip, int part) const {
        using Statistics = TileStatistics;
        const int lane = hf::lane();
        if constexpr (AlongFirst) {
            fused::Moments own{};
            HF_UNROLL for (int done = 0; done < length; done += HF_WAVE) {
                const int pixel = hf::min(done + lane, length - 1);
                const unsigned existing = Statistics::existing(done + lane < length && first(pixel).inside);
                Statistics::add(own, hf::load<16>(strip + lane % 16 * pitch + pixel / 16 * 16), existing);
            }
            HF_UNROLL for (int mask = 16; mask < HF_WAVE; mask *= 2) own.merge_lane(mask);
            if (lane < 16) Statistics::own()[part * 16 + lane].merge(own);
        } else {
            const unsigned existing = Statistics::existing(first_in(part, lane % 16).inside);
            HF_NO_UNROLL for (int channel = lane; channel < length; channel += HF_WAVE) {
                hf::Vec<T, 16> pixels;
                HF_UNROLL for (int i = 0; i < 16; ++i) pixels[i] = strip[i * pitch + channel];
                Statistics::add(Statistics::own()[channel], pixels, existing);
            }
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
        // Each column's terms are loaded once: a part ahead if the parts are columns, and else with the first part.
        ChannelTerms<Sums::results> terms[columns][halves];
        const auto load_terms = [&](int column, int half) HF_INLINE {
            terms[column][half] = terms_of(epilogue.from(half * channels, 0), first_channel + 16 * column, channels);
        };
        if constexpr (AlongFirst) load_terms(0, 0);
        if (!Loaded) load_residuals<ahead>(residuals, epilogue);

        for_each_constant<parts>([&](auto number) HF_INLINE {
            constexpr int part = decltype(number)::value;
            if constexpr (AlongFirst && part + 1 < parts) load_terms(part + 1, 0);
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
                if (Epilogue::has_residual && !together) values[tile] = load_tile(tile_at(tile));
                hf::Vec<float, Sums::results> sums[halves];
                HF_UNROLL for (int half = 0; half < halves; ++half) {
                    HF_UNROLL for (int r = 0; r < Sums::results; ++r)
                        sums[half][r] = product.sums[layer + turn][row][(column * halves + half) * Sums::results + r];
                    if (AlongFirst ? half && tile == 0 : part == 0) load_terms(column, half);
                    sums[half] = epilogue.apply(sums[half], terms[column][half], values[tile]);
                }
                values[tile] = hf::convert<T>(fused::has_glu ? fused::glu(sums[0], sums[halves - 1]) : sums[0]);
                if (!together) store_tile(tile_at(tile), values[tile]);
            }
            HF_UNROLL for (int tile = 0; tile < tiles * together; ++tile) store_tile(tile_at(tile), values[tile]);
            hf::sync_wave();
            for_each_run(part, [&](int, int at, auto offset, bool inside) {
                if (inside) hf::store(out + offset, hf::load<Width>(strip + at));
            });
            if constexpr (fused::has_statistics) tally(strip, part);
            hf::sync_wave();
        });
    }
};

template <class Sums, bool AlongFirst, int Width, int Interleaved, class FirstSpot, class SecondSpot>
HF_DEVICE auto sums_writer(FirstSpot first, SecondSpot second) {
    return SumsWriter<Sums, AlongFirst, Width, Interleaved, FirstSpot, SecondSpot>{first, second};
}
