// The steps in a kernel whose tiles are boxes of pixels that TMA moves (tile/tma.h). A box has four axes, of which the
// third is the batch. solvers/steps/in_boxes.py gives the build parameters.
#include "pooling_in_rows.h"
#include "prologue_in_rows.h"
#include "reshaping.h"
#include "statistics_in_panel.h"

namespace fused {

// Described by `BoxAxis` in Python. With no pooling, each pixel is a window.
struct BoxAxis { int box, phases, input_step, input_length, length, per_image, window, stride, pad, windows, boxes; };

// Where a tile's box lies. A pixel of a phase is the place pixel * phases + phase of the sums.
struct BoxPlace {
    int pixel[4], phase[4];

    // Boxes hold whole windows, so they may overlap.
    static HF_DEVICE int first_pixel(int j, unsigned box) {
        constexpr BoxAxis axes[4] = {BOX_AXES};
        return box * (axes[j].windows * axes[j].stride) - axes[j].pad;
    }

    HF_DEVICE int first_output(int j) const {
        constexpr BoxAxis axes[4] = {BOX_AXES};
        return unsigned(pixel[j] + axes[j].pad) / axes[j].stride * axes[j].phases + phase[j];
    }

    // Pools a panel that a group has written to `rows`, if the problem has that step.
    HF_DEVICE void pool(hf::u8* rows, int group) const {
        if constexpr (POOL_TAPS > 0) pool_rows<WINDOWS, POOL_TAPS>(rows, group, [&](unsigned window, int tap) {
            constexpr BoxAxis axes[4] = {BOX_AXES};
            int row = 0, inner = 1;
            // The nearest pixel stands in for padding, since it is in the window too.
            HF_UNROLL for (int j = 0; j < 4; window /= axes[j].windows, tap /= axes[j].window, inner *= axes[j++].box) {
                const int at = window % axes[j].windows * axes[j].stride + tap % axes[j].window;
                row += inner * hf::min(hf::max(at, axes[j].pad ? -pixel[j] : 0), axes[j].length - 1 - pixel[j]);
            }
            return row;
        });
    }

    // The box's number as a part of the statistics. The batch is its slowest digit.
    HF_DEVICE int part() const {
        constexpr BoxAxis axes[4] = {BOX_AXES};
        int part = pixel[2] / axes[2].box;
        HF_UNROLL for (int j = 0; j < 4; ++j)
            if (j != 2) part = (part * axes[j].boxes + pixel[j] / axes[j].box) * axes[j].phases + phase[j];
        return part;
    }

    // The columns that lie in the output. The box's slowest axis only limits their count.
    HF_DEVICE OwnColumns own_columns() const {
        constexpr BoxAxis axes[4] = {BOX_AXES};
        auto own = OwnColumns::below(BOX_ROWS);
        int inner = BOX_ROWS;
        HF_UNROLL for (int j = 3; j >= 0; --j) {
            const int box = axes[j].box, left = hf::ceil_div(axes[j].length - phase[j], axes[j].phases) - pixel[j];
            inner /= box;
            if (axes[j].length % (box * axes[j].phases) == 0 || left >= box) continue;
            if (inner * box == BOX_ROWS) own = OwnColumns::below(own.count ? left * inner : 0);
            else own.keep([&](int column) { return column / inner % box < left; });
        }
        return own;
    }
};

// The load steps with their terms in LDS, which has 8 bytes for each channel. The block's first two groups call it.
HF_DEVICE Prologue with_terms_in_lds(const Prologue& prologue, hf::u8* lds, int channels) {
    if constexpr (!Prologue::has_terms) return prologue;
    const Prologue near = prologue.in_lds(reinterpret_cast<float*>(lds), 0, channels, channels, 2 * hf::tma::group_threads);
    hf::sync_wave();
    hf::tma::sync_both_groups();
    return near;
}

// Of a row in a box of the input that starts at `corner`. The box may be longer on the last axis.
HF_DEVICE RowOrigin row_origin(const hf::tma::Corner& corner, unsigned row) {
    constexpr BoxAxis axes[4] = {BOX_AXES};
    RowOrigin origin{};
    HF_UNROLL for (int j = 0; j < 4; row /= axes[j++].box) {
        const unsigned at = corner.at[1 + j] + (j < 3 ? row % axes[j].box : row) * axes[j].input_step, last = axes[j].input_length - 1;
        origin.is_padding |= READS_PADDING && at > last;
        if (axes[j].per_image) origin.image = hf::min(at, last) / hf::max(axes[j].per_image, 1);
    }
    return origin;
}

// The gates of a box of the input travel with it, as GATE_ROWS more rows from byte GATES_AT on. If the threads read them
// from the tensor, each box would wait for another trip to memory.
HF_DEVICE void load_gates(hf::u8* rows, const hf::tma::TensorMap& gate, const hf::tma::Corner& corner, hf::tma::Barrier& barrier) {
    if (Prologue::has_gate) hf::tma::load_box(rows + GATES_AT, gate, {{corner.at[0], 0, 0, 0, row_origin(corner, 0).image}}, barrier);
}

// Runs the load steps on the first `Depth` channels of a box of the input that has arrived from `corner`.
// The one or two `Groups` that will multiply it call this, while their last product goes on.
template <int Rows, int Depth, int Groups>
HF_DEVICE void load_steps_in_box(const Prologue& prologue, hf::u8* rows, const hf::tma::Corner& corner) {
    load_steps_in_rows<Rows, Depth, Groups * hf::tma::group_threads>(
        prologue, rows, rows + GATES_AT, corner.at[0], [&](unsigned row) { return row_origin(corner, row); });
    hf::tma::publish_lds();
    hf::sync_wave();
    if (Groups == 1) hf::tma::sync_group(threadIdx.x / hf::tma::group_threads);
    else hf::tma::sync_both_groups();
}

}  // namespace fused
