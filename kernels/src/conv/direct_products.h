// The products of the direct kernels, in pairs where the target has packed multiply-adds.
#include "platform/instruction_order.h"
#include "platform/packed.h"
#include "direct_stencil.h"

// Where a product lies among those of a row of a tile with a row of the filter. `pair` counts pairs of channels.
// A packed multiply-add takes two products that are neighbours along one of the three, and that go to different sums.
template <bool SumsAreWeights>
struct RowProduct {
    static constexpr int pair_gap = SumsAreWeights ? 1 : INS;
    static constexpr bool by_channel = TARGET_CHANNELS * INS / pair_gap % 2 == 0;
    int tap_x, tile_x, pair;

    HF_DEVICE bool exists() const { return tap_x < Columns::taps && tile_x < Columns::tile && Columns::place(tile_x, tap_x) >= 0; }
    HF_DEVICE bool leads() const { return (by_channel ? pair / pair_gap : SumsAreWeights ? tap_x : tile_x) % 2 == 0; }

    HF_DEVICE RowProduct partner() const {
        const int step = leads() ? 1 : -1;
        if (by_channel) return {tap_x, tile_x, pair + step * pair_gap};
        return SumsAreWeights ? RowProduct{tap_x + step, tile_x, pair} : RowProduct{tap_x, tile_x + step, pair};
    }

    template <class Row, class Targets, class Weight>
    HF_DEVICE hf::MultiplyAdd operands(const Row& row, Targets& tile, const Point& start, int tile_y, int tap_y,
                                       Weight weight) const {
        const int out = pair / INS, in = out / OUTS * INS + pair % INS;
        const float source = row[Columns::place(tile_x, tap_x)][in];
        float &held = weight((tap_y * Columns::taps + tap_x) * TARGET_CHANNELS * INS + pair), &target = tile[tile_y][tile_x][out];
        if constexpr (SumsAreWeights) return {held, unless_overhanging(source, start, tile_y, tap_y, tile_x, tap_x), target};
        else return {target, source, held};
    }

    // The one that leads adds its partner too.
    template <class... Context>
    HF_DEVICE void add(Context&... context) const {
        if (!exists()) return;
        if (!hf::has_packed_fp32 || !partner().exists()) hf::multiply_add(operands(context...));
        else if (leads()) hf::multiply_add(operands(context...), partner().operands(context...));
    }
};

// Adds each product of one part with one tile: of a source and a weight to the tile or, with `SumsAreWeights`, of a
// source and the tile to a weight. `weight(i)` is the ith held one. Each source is read and converted once.
template <bool SumsAreWeights, class Weight>
HF_DEVICE void add_products(const Staged<Source>& staged, const Point& start, Part part, Tile& tile, Weight weight) {
    Point window = window_start(start);
    window.at[C] += part.channel;
    window.at[D] = Planes::source(start.at[D], part.plane);
    if (ROLL_ROWS) window.at[H] = Rows::source(start.at[H], part.row);
    if (window.at[D] < 0 || (ROLL_ROWS && window.at[H] < 0)) return;
    const T* corner = staged.at(window);
    constexpr int row_pitch = Source::box().pitch[H], height = HeldRows::span(), width = Columns::span();

    HF_UNROLL for (int y = 0; y < height; ++y) {
        if (hf::has_packed_fp32) hf::keep_order();
        float row[width][SOURCE_CHANNELS];
        read_row<Source, Columns>(row, corner + y * row_pitch, window.at[W], HeldRows::mask(window.at[H], y));
        HF_UNROLL for (int tile_y = 0; tile_y < Rows::tile; ++tile_y) {
            const int tap_y = HeldRows::tap(tile_y, y);
            if (tap_y < 0) continue;
            HF_UNROLL for (int tap_x = 0; tap_x < Columns::taps; ++tap_x)
                HF_UNROLL for (int tile_x = 0; tile_x < Columns::tile; ++tile_x)
                    HF_UNROLL for (int pair = 0; pair < TARGET_CHANNELS * INS; ++pair)
                        RowProduct<SumsAreWeights>{tap_x, tile_x, pair}.add(row, tile, start, tile_y, tap_y, weight);
        }
    }
}
