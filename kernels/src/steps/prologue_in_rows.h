// The load steps on a box that TMA has put in LDS (platform/tma.h): a row of 64 channels for each pixel.
#include "platform/tma.h"
#include "prologue.h"

namespace fused {

// A row's image is one that exists, even if the row lies outside x.
struct RowOrigin {
    int image;
    bool is_padding;
};

// Changes the first `Channels` of each row in place. They start at `first_channel`.
// origin_of(row) gives a `RowOrigin`. The first row has the lowest image, and the last the highest. `gate_rows` is a box
// of the gate with a row for each of those images.
// So many `Threads` share the work. Each must then `publish_lds`, and meet the others, before the rows are multiplied.
template <int Rows, int Channels, int Threads, class OriginOf>
HF_DEVICE void load_steps_in_rows(const Prologue& prologue, hf::u8* rows, const hf::u8* gate_rows, int first_channel, OriginOf origin_of) {
    constexpr int run = 8, pieces = Channels > 32 ? 8 : Channels > 16 ? 4 : 2, step = Threads / pieces;
    constexpr int most_together = Prologue::is_gate_alone && Rows <= 96 ? 6 : 4;  // a narrow product leaves more registers
    constexpr int turns = hf::ceil_div(Rows, step), together = hf::ceil_div(turns, hf::ceil_div(turns, most_together));
    const int piece = threadIdx.x % pieces, first_row = threadIdx.x % Threads / pieces, channel = first_channel + piece * run;
    if (piece * run >= Channels) return;
    const auto terms = prologue.terms<run>(channel);
    T* own = reinterpret_cast<T*>(rows + (piece ^ first_row % 8) * 16);

    const int first_image = origin_of(0).image;
    const auto gates_of = [&](int image) {
        const unsigned row = image - first_image;
        return hf::load_if<run>(Prologue::has_gate, reinterpret_cast<const T*>(gate_rows + row * hf::tma::row_bytes + (piece ^ row % 8) * 16));
    };
    const auto change_rows = [&](auto gates_in) {
        HF_NO_UNROLL for (int first = first_row; first < Rows; first += together * step) {
            hf::Vec<T, run> values[together], gates[together];
            bool wanted[together];
            HF_UNROLL for (int i = 0; i < together; ++i) {
                const RowOrigin origin = origin_of(hf::min(first + i * step, Rows - 1));
                wanted[i] = (Rows % (together * step) == 0 || first + i * step < Rows) && !origin.is_padding;
                values[i] = hf::load_if<run>(wanted[i], own + (first + i * step) * 64);
                gates[i] = gates_in(origin.image);
            }
            HF_UNROLL for (int i = 0; i < together; ++i) {
                if constexpr (Prologue::is_gate_alone) values[i] = hf::tma::times(values[i], gates[i]);
                else values[i] = prologue.finish(hf::convert<float>(values[i]), terms, gates[i]);
                if (wanted[i]) hf::store(own + (first + i * step) * 64, values[i]);
            }
        }
    };
    if (Prologue::has_gate && first_image != origin_of(Rows - 1).image) return change_rows(gates_of);
    const auto shared = gates_of(first_image);
    change_rows([&](int) { return shared; });
}

}  // namespace fused
