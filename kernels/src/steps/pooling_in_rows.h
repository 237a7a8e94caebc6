// Max pooling of a box in LDS that TMA will store (platform/tma.h): a row of 64 channels for each pixel.
#include "platform/tma.h"

namespace fused {

// Leaves so many `Outputs` in the first rows. Each is the largest of the rows row_of(output, tap), for all `Taps`.
// A whole group calls it, once its threads have written the rows.
template <int Outputs, int Taps, class RowOf>
HF_DEVICE void pool_rows(hf::u8* rows, int group, RowOf row_of) {
    constexpr int step = hf::tma::group_threads / 8, turns = hf::ceil_div(Outputs, step);
    const int piece = threadIdx.x % 8, first = threadIdx.x % hf::tma::group_threads / 8;
    const auto at = [&](unsigned row) { return reinterpret_cast<T*>(rows + row * hf::tma::row_bytes + (piece ^ row % 8) * 16); };
    hf::Vec<T, 8> largest[turns];
    hf::tma::sync_group(group);
    HF_UNROLL for (int turn = 0; turn < turns; ++turn) {
        const int output = hf::min(first + turn * step, Outputs - 1);
        largest[turn] = hf::load<8>(at(row_of(output, 0)));
        HF_UNROLL for (int tap = 1; tap < Taps; ++tap) largest[turn] = hf::tma::larger(largest[turn], hf::load<8>(at(row_of(output, tap))));
    }
    hf::tma::sync_group(group);
    HF_UNROLL for (int turn = 0; turn < turns; ++turn)
        if (first + turn * step < Outputs) hf::store(at(first + turn * step), largest[turn]);
    hf::sync_wave();
}

}  // namespace fused
