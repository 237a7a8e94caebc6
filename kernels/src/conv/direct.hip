// Forward and backward-data convolution for few channels per group, with channels first or last.
// A block copies its box of the source to LDS, and each thread computes register tiles of the target from there.
#include "direct_products.h"
#include "steps/epilogue.h"
#include "steps/statistics_in_tiles.h"

constexpr int PART_PITCH = (HELD + 3) / 4 * 4;
using ThreadMoments = fused::Moments[TARGET_CHANNELS];

// Puts the block's weights in LDS as floats, in the order in which threads use them. The order repeats from group to
// group, so a thread finds one weight's place and then takes that weight of several groups.
HF_DEVICE void stage_weights(float* lds, const T* __restrict__ weights, unsigned first_slot) {
    constexpr int period = SLOTS_PER_GROUP * PARTS * HELD, repeats = block_spread().count[C] / SLOTS_PER_GROUP;
    constexpr int teams = hf::min(repeats, hf::max(1, THREADS / period)), turns = hf::ceil_div(repeats, teams);
    constexpr int passes = hf::ceil_div(period * teams, THREADS), batch = hf::min(turns, 16);
    constexpr int together = hf::min(passes, 16 / batch);
    constexpr Index step = teams * GROUPS_AT_ONCE * weight_strides().group;
    constexpr int lds_step = teams * SLOTS_PER_GROUP * SLOT_PITCH;
    const int present = hf::min<int>(repeats, (SLOTS - first_slot) / SLOTS_PER_GROUP);

    HF_NO_UNROLL for (int first_pass = 0; first_pass < passes; first_pass += together) {
        HF_NO_UNROLL for (int first_turn = 0; first_turn < turns; first_turn += batch) {
            T values[together][batch];
            int places[together], left[together];
            HF_UNROLL for (int pass = 0; pass < together; ++pass) {
                const unsigned item = threadIdx.x + (first_pass + pass) * THREADS, team = item / period;
                const unsigned repeat = first_turn * teams + team, part = item / HELD % PARTS;
                const unsigned slot = repeat * SLOTS_PER_GROUP + item / HELD / PARTS % SLOTS_PER_GROUP;
                const auto from = hf::readable<BUFFERED>(weights) + weight_offset(first_slot + slot, part, item % HELD);
                places[pass] = slot * SLOT_PITCH + part * PART_PITCH + item % HELD;
                left[pass] = team < teams ? present - repeat : 0;
                HF_UNROLL for (int i = 0; i < batch; ++i)
                    values[pass][i] = hf::load_if<1>(i * teams < left[pass], from + i * step)[0];
            }
            HF_UNROLL for (int pass = 0; pass < together; ++pass) {
                HF_UNROLL for (int i = 0; i < batch; ++i) {
                    hf::await(hf::bit_cast<hf::Word<sizeof(T)>>(values[pass][i]));
                    if (i * teams < left[pass]) lds[places[pass] + i * lds_step] = hf::convert<float>(values[pass][i]);
                }
            }
        }
    }
}

// Calls visit(row, column, channel) for each piece of a tile that lies in the target. A piece is one access.
template <class Visit>
HF_DEVICE void for_each_piece(const Point& start, Visit visit) {
    constexpr Box box = Target::box();
    HF_UNROLL for (int y = 0; y < Rows::tile; ++y) {
        HF_UNROLL for (int x = 0; x < Columns::tile; x += box.vector_w) {
            if (!TileRows::mask(start.at[H], y) || !TileColumns::mask(start.at[W], x)) continue;
            HF_UNROLL for (int channel = 0; channel < TARGET_CHANNELS; channel += box.vector_c) visit(y, x, channel);
        }
    }
}

// Writes the tile to LDS or to the tensor itself: `steps` are the pitches of the one or the strides of the other.
// The epilogue starts at the tile's first element. What was written is added to the `moments`.
template <class Step>
HF_DEVICE void write_tile(T* to, PerAxis<Step> steps, const Point& start, Tile& tile, const Epilogue& epilogue, ThreadMoments& moments) {
    constexpr int across = Target::box().vector_w, deep = Target::box().vector_c;
    ChannelTerms<deep> terms[TARGET_CHANNELS / deep];
    HF_UNROLL for (int i = 0; i < TARGET_CHANNELS / deep; ++i) terms[i] = epilogue.terms<deep>(i * deep);
    const auto residual_at = [&](int y, int x, int channel) {
        constexpr PerAxis<Index> stride = Target::box().stride;
        return epilogue.residual_at<across * deep>(y * stride[H] + x * stride[W] + channel * stride[C]);
    };
    // Left to itself, AMD's compiler waits for each piece of the residual before it loads the next.
    constexpr bool loads_first = Epilogue::has_residual && !hf::has_async_copy;
    using Piece = hf::Vec<T, across * deep>;
    using Held = hf::Word<sizeof(Piece)>;
    Held residuals[Rows::tile][Columns::tile / across][TARGET_CHANNELS / deep];
    if constexpr (loads_first) {
        for_each_piece(start, [&](int y, int x, int channel) {
            residuals[y][x / across][channel / deep] = hf::bit_cast<Held>(residual_at(y, x, channel));
        });
    }
    for_each_piece(start, [&](int y, int x, int channel) {
        hf::Vec<float, across * deep> piece;
        HF_UNROLL for (int i = 0; i < across * deep; ++i) piece[i] = tile[y][x + i % across][channel + i / across];
        const auto residual = loads_first ? hf::bit_cast<Piece>(residuals[y][x / across][channel / deep]) : residual_at(y, x, channel);
        const Piece finished = epilogue.finish(piece, terms[channel / deep], residual);
        hf::store(to + y * steps[H] + x * steps[W] + channel * steps[C], finished);
        piece = hf::convert<float>(finished);
        HF_UNROLL for (int i = 0; i < across * deep; ++i) tile[y][x + i % across][channel + i / across] = piece[i];
    });
    ThreadMoments more = {};
    if constexpr (fused::has_statistics) fused::gather_moments(more, [&](auto visit) {
        for_each_piece(start, [&](int y, int x, int channel) {
            HF_UNROLL for (int i = 0; i < across * deep; ++i) visit(channel + i / across, tile[y][x + i % across][channel + i / across]);
        });
    });
    HF_UNROLL for (int channel = 0; channel < TARGET_CHANNELS; ++channel) moments[channel].merge(more[channel]);
}

// A box is a part of the statistics. Where that is the only one, its block writes them.
HF_DEVICE void write_statistics(const ThreadMoments& own, const Point& block, const Point& mine, float* table, fused::StatisticsOutput out) {
    constexpr PerAxis<int> count = block_spread().count, blocks = grid_spread().count, length = Target::box().length;
    const auto place = [](const Point& p, PerAxis<int> of) { return fused::TilePlace{p.at[N], p.at[C], (p.at[D] * of.h + p.at[H]) * of.w + p.at[W]}; };
    fused::write_block_moments<THREADS, count.n, count.c, count.d * count.h * count.w>(
        out, table, own, threadIdx.x < block_spread().total() ? place(mine, count) : fused::TilePlace{0, 0, -1},
        place(block, blocks), blocks.d * blocks.h * blocks.w, {length.n, length.c});
}

HF_KERNEL_FITTING(conv_direct, THREADS, RESIDENT_BLOCKS,
                  const T* __restrict__ source, const T* __restrict__ weights, T* __restrict__ target EPILOGUE_PARAMETERS
                  STATISTICS_OUTPUT_PARAMETERS) {
    constexpr Spread spread = block_spread();
    constexpr Box box = Target::box();
    const Point mine = spread.locate(threadIdx.x), first = grid_spread().locate(blockIdx.x);
    const int channel = tile_start(first, mine).at[C];
    const auto fetch = [&](const Point& block, T* buffer, bool is_first) HF_INLINE {
        staged_source(block, buffer).fetch(source, [&]() HF_INLINE {
            if (is_first) stage_weights(hf::lds<float>(), weights, first.at[C] * spread.count[C]);
        });
        if (is_first && channel < box.length[C]) GIVEN_EPILOGUE.prefetch_term(channel);
    };
    for_each_box(fetch, [&](const Point& block, T* buffer) HF_INLINE {
        ThreadMoments moments = {};
        Point start = tile_start(block, mine);
        HF_NO_UNROLL for (int step = 0; step < WALK; ++step, start.at[H] += Rows::tile) {
            const bool active = threadIdx.x < spread.total() && in_target(start);
            if (!STAGE_TARGET && !active) break;
            Index offset = 0;
            HF_UNROLL for (int axis = 0; axis < AXES; ++axis) offset += start.at[axis] * box.stride[axis];
            const Epilogue epilogue = GIVEN_EPILOGUE.from(channel, offset);
            Tile tile = {};
            if (active) HF_NO_UNROLL for (int part = 0; part < PARTS; ++part) {
                const float* own = hf::lds<float>() + mine.at[C] * SLOT_PITCH + part * PART_PITCH;
                float held[HELD];
                HF_UNROLL for (int i = 0; i < HELD; ++i) held[i] = hf::load<4>(own + i / 4 * 4)[i % 4];
                add_products<false>(staged_source(block, buffer), start, part, tile, held);
            }
            if constexpr (STAGE_TARGET) {  // over the source and the weights, so there is one tile and one box
                const Staged<Target> result(hf::lds<T>(), tile_start(block));
                __syncthreads();
                if (active) write_tile(result.at(start), box.pitch, start, tile, epilogue, moments);
                __syncthreads();
                result.flush(target);
            } else {
                write_tile(target + offset, box.stride, start, tile, epilogue, moments);
            }
        }
        float* table = STAGES > 1 ? reinterpret_cast<float*>(buffer) : hf::lds<float>();
        if constexpr (fused::has_statistics) write_statistics(moments, block, mine, table, GIVEN_STATISTICS_OUTPUT);
    });
}
