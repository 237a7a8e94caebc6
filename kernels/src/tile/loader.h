// The loader in which each thread moves its share of an operand's tile, in runs along the tile's contiguous axis.
//
// A run is contiguous in the tensor too, or `gathered`: loaded one element at a time. Neighbouring threads then take
// neighbouring rows, so an NCHW tensor changes its layout on the way. A transposed tile (lds_tile.h) is K-major, but its
// runs lie along MN. A thread loads a stack of runs at neighbouring depths, and transposes it in registers.
// A `shifted` operand is K-major, and each of its loads gives the runs of several neighbouring `rows`.
//
// With DIRECT_LOADS a wave's runs land side by side, so each lane fetches the run that the swizzle puts in its place.
#include "steps/prologue.h"
#include "pipeline.h"

// The load steps of one group of x's `channels`. The terms of `all` channels lie in LDS, from TERMS_AT on.
struct LoadSteps {
    Prologue prologue;
    int channels, all;

    // All of a block's threads call this once.
    static HF_DEVICE LoadSteps start(Prologue given, int channels, int all) {
        if constexpr (Prologue::has_terms) given = given.in_lds(hf::sole_lds<float>() + TERMS_AT, 0, all, hf::round_up(all, 4)), hf::sync_lds();
        return {given, channels, all};
    }

    HF_DEVICE LoadSteps of_group(int group) const { return {prologue.from(group * channels, 0), channels, all}; }
};

// What a run of x needs for those steps. It covers `Channels` channels: one, or one for each element. TERM_WIDTH of them
// exist together or not at all.
template <int Count, int Channels = Count>
struct SteppedRun {
    static constexpr int width = hf::min(Channels, TERM_WIDTH), each = Count / Channels;
    int channel;
    bool wanted;
    hf::Vec<T, width> gates[Channels / width];

    HF_DEVICE void start(const LoadSteps& steps, int image, int first_channel, bool is_wanted) {
        channel = first_channel, wanted = is_wanted;
        HF_UNROLL for (int i = 0; i < Channels / width; ++i)
            gates[i] = steps.prologue.gates_at<width>(INDEX(image) * steps.all + hf::min(channel + i * width, steps.channels - width));
    }

    // The run as it goes to LDS. Padding stays zero.
    template <class Run>
    HF_DEVICE auto finish(const LoadSteps& steps, const Run& run) const {
        if constexpr (Prologue::is_empty) {
            return run;
        } else {
            hf::Vec<T, Count> factors;
            HF_UNROLL for (int e = 0; e < Count; ++e) factors[e] = gates[e / each / width][e / each % width];
            const auto terms = steps.prologue.terms<Channels, width>(channel, steps.channels);
            using Together = hf::Word<width * each * sizeof(T)>;
            auto parts = hf::bit_cast<hf::Vec<Together, Channels / width>>(steps.prologue.finish(hf::convert<float>(run.values()), terms, factors));
            HF_UNROLL for (int i = 0; i < Channels / width; ++i) parts[i] = wanted && channel + i * width < steps.channels ? parts[i] : Together{};
            return hf::Copy<T, Count, true>{hf::bit_cast<hf::Word<Count * sizeof(T)>>(parts)};
        }
    }
};

// How the runs of a tile are dealt to threads. The tile has `Rows` rows, each of `Runs` runs.
template <int Rows, int Runs, int Width, int Threads, bool Gathered, bool Transposed>
struct RunShares {
    static constexpr int stack = !Transposed ? 1 : !Gathered && Rows * Runs % (4 * Threads) == 0 ? 4 : 2, stacks = Rows / stack;
    // Threads take the `near_runs` of one cache line first, then stacks, then further runs.
    static constexpr int near_runs = Gathered ? 1 : hf::min(Transposed ? 8 : 128 / (Width * int(sizeof(T))), Runs & -Runs);
    static constexpr int row_threads = Gathered || Runs > near_runs || Transposed ? hf::min(Threads / near_runs, stacks & -stacks) : Threads / near_runs;
    static constexpr int run_threads = Threads / row_threads;
    static constexpr int run_slots = hf::ceil_div(Runs, run_threads), row_slots = hf::ceil_div(stacks, row_threads);

    static HF_DEVICE int own_row() { return threadIdx.x % Threads / near_runs % row_threads * stack; }
    static HF_DEVICE int own_run() {
        return threadIdx.x % near_runs + threadIdx.x % Threads / (near_runs * row_threads) * near_runs;
    }
};

// `Operand` says which element of the tensor is at a row and a depth, as that in conv/igemm_view.h does.
template <class Operand, class Tile>
struct ThreadLoader {
    static constexpr bool along_mn = Tile::mn_major || Tile::transposed;
    static constexpr int width = Operand::width, tile_mn = Tile::mn_size / Operand::rows * Operand::rows, tile_depth = Tile::depth_size;
    using Shares = RunShares<along_mn ? tile_depth : tile_mn / Operand::rows, (along_mn ? tile_mn : tile_depth) / width, width, loading_threads,
                             Operand::gathered, Tile::transposed>;
    static constexpr int stack = Shares::stack;
    static constexpr int mn_slots = along_mn ? Shares::run_slots : Shares::row_slots;
    static constexpr int depth_slots = along_mn ? Shares::row_slots : Shares::run_slots;
    static constexpr int mn_step = along_mn ? Shares::run_threads * width : Shares::row_threads * Operand::rows;
    static constexpr int depth_step = along_mn ? Shares::row_threads * stack : Shares::run_threads * width;

    hf::Readable<T, BUFFERED> data;
    int own_mn, own_depth;
    typename Operand::Part rows[mn_slots];
    typename Operand::Run copies[depth_slots][mn_slots][stack];
    LoadSteps steps;
    SteppedRun<width, along_mn ? 1 : width> stepped[depth_slots][mn_slots][stack];

    HF_DEVICE ThreadLoader(Operand operand, const T* tensor, int first_mn, const LoadSteps& steps = {})
        : data(hf::readable<BUFFERED>(tensor)), steps(steps) {
        own_mn = along_mn ? Shares::own_run() * width : Shares::own_row() * Operand::rows;
        own_depth = along_mn ? Shares::own_row() : Shares::own_run() * width;
        if (!along_mn && Shares::near_runs == 1 && Shares::row_threads % HF_WAVE == 0) own_depth = hf::uniform(own_depth);
        if constexpr (DIRECT_LOADS) own_depth = Tile::swizzle(Tile::plain_bytes(own_mn, own_depth)) / sizeof(T) % tile_depth;
        HF_UNROLL for (int i = 0; i < mn_slots; ++i)
            rows[i] = operand.template at_row<tile_mn, along_mn ? width : Operand::rows>(first_mn, own_mn + i * mn_step);
    }

    HF_DEVICE void start(Operand operand, T* tile, int first_depth) {
        const auto row_stride = operand.template row_stride<tile_mn>();
        HF_UNROLL for (int k = 0; k < depth_slots; ++k) {
            HF_UNROLL for (int level = 0; level < stack; ++level) {
                const int more = k * depth_step + level;
                const auto depth = operand.at_depth(first_depth, own_depth, more, stack);
                const bool exists = operand.has_depth(first_depth + own_depth + more);
                const auto column = hf::plus_own(hf::plus_shared(data, operand.shared_offset(first_depth)), depth.offset);
                HF_UNROLL for (int i = 0; i < mn_slots; ++i) {
                    if (!BUFFERED && !has_slot(i, k)) continue;
                    const bool in_tile = exists & has_slot(i, k) & !rows[i].is_skipped, wanted = in_tile & operand.has(rows[i], depth);
                    const auto from = hf::plus_shared(hf::plus_own(column, row_stride ? rows[0].offset : rows[i].offset),
                                                      operand.shared_offset(more) + i * mn_step * row_stride);
                    auto& copy = copies[k][i][level];
                    if constexpr (Operand::gathered || Operand::shifted) operand.start(copy, from, in_tile, rows[i], depth);
                    else if constexpr (DIRECT_LOADS) hf::copy_direct<width * sizeof(T)>(wave_slot(tile, i), from, wanted);
                    else copy.start(slot(tile, i, k), from, wanted);
                    if constexpr (Operand::has_steps) stepped[k][i][level].start(steps, rows[i].image, depth.channel, wanted);
                }
            }
        }
    }

    HF_DEVICE void finish(T* tile) const {
        if constexpr (DIRECT_LOADS) return;
        HF_UNROLL for (int k = 0; k < depth_slots; ++k) {
            HF_UNROLL for (int i = 0; i < mn_slots; ++i) {
                if (BUFFERED && ((i + 1) * mn_step > tile_mn || (k + 1) * depth_step > tile_depth)) {
                    HF_UNROLL for (int level = 0; level < stack; ++level) copies[k][i][level].arrive();
                }
                if (!has_slot(i, k)) continue;
                if constexpr (Tile::transposed) store_transposed(tile, i, k);
                else if constexpr (!Operand::shifted) finished(i, k, 0).finish(slot(tile, i, k));
                else HF_UNROLL for (int row = 0; row < Operand::rows; ++row)
                    copies[k][i][0].finish(Tile::at(tile, own_mn + i * mn_step + row, own_depth, 0, k * depth_step), row);
            }
        }
    }

private:
    HF_DEVICE auto finished(int i, int k, int level) const {
        if constexpr (Operand::has_steps) return stepped[k][i][level].finish(steps, copies[k][i][level]);
        else return copies[k][i][level];
    }

    HF_DEVICE void store_transposed(T* tile, int i, int k) const {
        decltype(finished(i, k, 0)) runs[stack];
        HF_UNROLL for (int level = 0; level < stack; ++level) runs[level] = finished(i, k, level);
        HF_UNROLL for (int e = 0; e < width; ++e) {
            hf::Vec<hf::u32, stack / 2> pairs;
            HF_UNROLL for (int j = 0; j < stack / 2; ++j) pairs[j] = runs[2 * j].paired_with(runs[2 * j + 1], e);
            hf::store(reinterpret_cast<hf::u32*>(slot(tile, i, k, e)), pairs);
        }
    }

    HF_DEVICE bool has_slot(int i, int k) const {
        return ((i + 1) * mn_step <= tile_mn || own_mn + i * mn_step < tile_mn) &&
               ((k + 1) * depth_step <= tile_depth || own_depth + k * depth_step < tile_depth);
    }

    static HF_DEVICE T* wave_slot(T* tile, int i) {
        static_assert(!DIRECT_LOADS || (!along_mn && depth_slots == 1 && tile_mn % mn_step == 0 && mn_step % 8 == 0), "whole rows");
        return tile + (i * loading_threads + hf::uniform(loading_thread() / HF_WAVE) * HF_WAVE) * width;
    }

    HF_DEVICE T* slot(T* tile, int i, int k, int more_mn = 0) const {
        return Tile::at(tile, own_mn, own_depth, i * mn_step + more_mn, k * depth_step);
    }
};
