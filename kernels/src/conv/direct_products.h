// The products of the direct kernels, in pairs where the target has packed multiply-adds.
#include "platform/instruction_order.h"
#include "platform/packed.h"
#include "direct_stencil.h"

// Adds each product of one part with one tile: of a source and a weight to the tile or, with `SumsAreWeights`, of a
// source and the tile to a weight. Each source is read and converted once.
template <bool SumsAreWeights>
HF_DEVICE void add_products(const Staged<Source>& staged, const Point& start, Part part, Tile& tile, float (&weights)[HELD]) {
    Point window = window_start(start);
    window.at[C] += part.channel;
    window.at[D] = Planes::source(start.at[D], part.plane);
    if (ROLL_ROWS) window.at[H] = Rows::source(start.at[H], part.row);
    if (window.at[D] < 0 || (ROLL_ROWS && window.at[H] < 0)) return;
    const T* corner = staged.at(window);
    constexpr int row_pitch = Source::box().pitch[H], height = HeldRows::span(), width = Columns::span();

    // A packed multiply-add takes two products that go to different sums. They are neighbours along the pairs of
    // channels if those come in twos, and else along the taps or the tile.
    constexpr int gap = SumsAreWeights ? 1 : INS, pair_step = TARGET_CHANNELS * INS / gap % 2 ? 0 : gap;
    constexpr int tap_step = !pair_step && SumsAreWeights, x_step = !pair_step && !SumsAreWeights;
    const auto exists = [](int tap, int x) { return tap < Columns::taps && x < Columns::tile && Columns::place(x, tap) >= 0; };

    HF_UNROLL for (int y = 0; y < height; ++y) {
        hf::keep_order();
        float row[width][SOURCE_CHANNELS];
        read_row<Source, Columns>(row, corner + y * row_pitch, window.at[W], HeldRows::mask(window.at[H], y));
        HF_UNROLL for (int tile_y = 0; tile_y < Rows::tile; ++tile_y) {
            const int tap_y = HeldRows::tap(tile_y, y);
            if (tap_y < 0) continue;
            const auto product = [&](int tap, int x, int pair) HF_INLINE -> hf::MultiplyAdd {
                const int out = pair / INS, in = out / OUTS * INS + pair % INS;
                const float source = row[Columns::place(x, tap)][in];
                float &held = weights[(tap_y * Columns::taps + tap) * TARGET_CHANNELS * INS + pair], &target = tile[tile_y][x][out];
                if constexpr (!SumsAreWeights) return {target, source, held};
                // Beyond its edge dy reads as zeros, which must not meet an infinity.
                const hf::u32 mask = HeldRows::overhang_mask(start.at[H], tile_y, tap_y) & Columns::overhang_mask(start.at[W], x, tap);
                return {held, hf::bit_cast<float>(hf::bit_cast<hf::u32>(source) & mask), target};
            };
            HF_UNROLL for (int tap = 0; tap < Columns::taps; ++tap)
                HF_UNROLL for (int x = 0; x < Columns::tile; ++x)
                    HF_UNROLL for (int pair = 0; pair < TARGET_CHANNELS * INS; ++pair) {
                        if (!exists(tap, x)) continue;
                        const int side = (pair_step ? pair / gap : tap_step ? tap : x) % 2 ? -1 : 1;
                        const bool paired = hf::has_packed_fp32 && exists(tap + side * tap_step, x + side * x_step);
                        if (!paired) hf::multiply_add(product(tap, x, pair));
                        else if (side > 0) hf::multiply_add(product(tap, x, pair), product(tap + tap_step, x + x_step, pair + pair_step));
                    }
        }
    }
}
