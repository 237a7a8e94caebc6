// Writes a wave's sums to a tensor. They pass through LDS, 16 lines at a time, so that neighbouring lanes store
// neighbouring runs of `Width` elements whichever way the tensor is contiguous: along the first lines or the second.
#include "product.h"

// One line's part of an element's offset, and whether the tensor has such a line.
template <class Offset>
struct Spot {
    Offset offset;
    bool inside;
};

// `Woven` layers, from `layer` on, alternate along the first lines: line i of layer + l is first(i * Woven + l).
// The block's LDS must hold 16 rows for each wave, each row a wave's lines along the runs and 16 bytes more.
template <bool AlongFirst, int Width, int Woven, class Sums, class Out, class FirstSpot, class SecondSpot>
HF_DEVICE void write_sums(const Sums& product, int layer, Out* out, FirstSpot first, SecondSpot second) {
    using Op = typename Sums::Op;
    constexpr int length = 16 * (AlongFirst ? Sums::rows * Woven : Sums::columns), runs = length / Width;
    constexpr int pitch = length + 16 / sizeof(Out);
    Out* strip = hf::lds<Out>() + hf::wave() * 16 * pitch;

    HF_UNROLL for (int part = 0; part < (AlongFirst ? Sums::columns : Sums::rows * Woven); ++part) {
        HF_UNROLL for (int tile = 0; tile < length / 16; ++tile) {
            const int weave = (AlongFirst ? tile : part) % Woven, row = (AlongFirst ? tile : part) / Woven;
            const float* sums = product.sums[layer + weave][row] + (AlongFirst ? part : tile) * Sums::results;
            constexpr int run = AlongFirst ? 1 : Op::run;
            HF_UNROLL for (int r = 0; r < Sums::results; r += run) {
                hf::Vec<float, run> values;
                HF_UNROLL for (int i = 0; i < run; ++i) values[i] = sums[r + i];
                const int at = AlongFirst ? Op::second(r) * pitch + (row * 16 + Op::first(r)) * Woven + weave
                                          : Op::first(r) * pitch + tile * 16 + Op::second(r);
                hf::store(strip + at, hf::convert<Out>(values));
            }
        }
        hf::sync_wave();
        HF_UNROLL for (int done = 0; done < 16 * runs; done += HF_WAVE) {
            const unsigned item = done + hf::lane(), across = item / runs, along = item % runs * Width;
            const auto a = first(AlongFirst ? along : (part / Woven * 16 + across) * Woven + part % Woven);
            const auto b = second(AlongFirst ? part * 16 + across : along);
            if (across < 16 && a.inside && b.inside)
                hf::store(out + (a.offset + b.offset), hf::load<Width>(strip + across * pitch + along));
        }
        hf::sync_wave();
    }
}
