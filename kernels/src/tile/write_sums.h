// Writes a wave's sums to a tensor. They pass through LDS, 16 lines at a time, so that neighbouring lanes store
// neighbouring runs of `Width` elements whichever way the tensor is contiguous: along the first lines or the second.
// A residual comes the same way in reverse, so that the epilogue meets it in fp32, where the sums are.
#include "conv/epilogue.h"
#include "product.h"

// One line's part of an element's offset, and whether the tensor has such a line.
template <class Offset>
struct Spot {
    Offset offset;
    bool inside;
};

// Where the runs of a wave's sums go. `first(i)` and `second(j)` give the `Spot` of a line.
// `Woven` layers of sums alternate along the first lines: line i of the l-th is first(i * Woven + l).
template <class Sums, bool AlongFirst, int Width, int Woven, class FirstSpot, class SecondSpot>
struct SumsWriter {
    using Op = typename Sums::Op;
    static constexpr int length = 16 * (AlongFirst ? Sums::rows * Woven : Sums::columns), runs = length / Width;
    static constexpr int parts = AlongFirst ? Sums::columns : Sums::rows * Woven, pitch = length + 16 / sizeof(T);
    static constexpr int turns = (16 * runs + HF_WAVE - 1) / HF_WAVE;
    FirstSpot first;
    SecondSpot second;

    // Calls visit(turn, place in the strip, offset in the tensor, whether it exists) for this lane's runs of a part.
    template <class Visit>
    HF_DEVICE void for_each_run(int part, Visit visit) const {
        HF_UNROLL for (int turn = 0; turn < turns; ++turn) {
            const unsigned item = turn * HF_WAVE + hf::lane(), across = item / runs, along = item % runs * Width;
            const auto a = first(AlongFirst ? along : (part / Woven * 16 + across) * Woven + part % Woven);
            const auto b = second(AlongFirst ? part * 16 + across : along);
            visit(turn, across * pitch + along, a.offset + b.offset, across < 16 && a.inside && b.inside);
        }
    }

    // Asks the cache for the residual, before the product starts.
    HF_DEVICE void prefetch(const Epilogue& epilogue) const {
        if constexpr (Epilogue::has_residual) {
            constexpr int step = hf::min<int>(length, 64 / sizeof(T)), steps = (length + step - 1) / step;
            HF_UNROLL for (int done = 0; done < 16 * parts * steps; done += HF_WAVE) {
                const unsigned item = done + hf::lane(), across = item / steps, along = item % steps * step;
                const auto a = first(AlongFirst ? along : across), b = second(AlongFirst ? across : along);
                if (across < 16 * parts && a.inside && b.inside) hf::prefetch(epilogue.residual + (a.offset + b.offset));
            }
        }
    }

    // Writes the layers from `layer` on. The second lines are the epilogue's channels, of which `channels` exist.
    // The block's LDS must hold 16 rows for each wave, each row a wave's lines along the runs and 16 bytes more.
    HF_DEVICE void write(const Sums& product, int layer, T* out, const Epilogue& epilogue, int first_channel,
                         int channels) const {
        T* strip = hf::lds<T>() + hf::wave() * 16 * pitch;
        hf::Vec<T, Width> residuals[turns];
        const auto load_residuals = [&](int part) {
            for_each_run(part, [&](int turn, int, auto offset, bool inside) {
                residuals[turn] = epilogue.residual_at<Width>(offset, inside);
            });
        };
        if (Epilogue::has_residual) load_residuals(0);

        HF_UNROLL for (int part = 0; part < parts; ++part) {
            if constexpr (Epilogue::has_residual) {
                for_each_run(part, [&](int turn, int at, auto, bool inside) {
                    if (inside) hf::store(strip + at, residuals[turn]);
                });
                if (part + 1 < parts) load_residuals(part + 1);
                hf::sync_wave();
            }
            HF_UNROLL for (int tile = 0; tile < length / 16; ++tile) {
                const int weave = (AlongFirst ? tile : part) % Woven, row = (AlongFirst ? tile : part) / Woven;
                const int column = AlongFirst ? part : tile;
                const float* sums = product.sums[layer + weave][row] + column * Sums::results;
                constexpr int run = AlongFirst ? 1 : Op::run, together = hf::min(run, Width);
                HF_UNROLL for (int r = 0; r < Sums::results; r += run) {
                    T* at = strip + (AlongFirst ? Op::second(r) * pitch + (row * 16 + Op::first(r)) * Woven + weave
                                                : Op::first(r) * pitch + tile * 16 + Op::second(r));
                    hf::Vec<float, run> values;
                    HF_UNROLL for (int i = 0; i < run; ++i) values[i] = sums[r + i];
                    const int channel = first_channel + column * 16 + Op::second(r);
                    const auto residual = Epilogue::has_residual ? hf::load<run>(at) : hf::Vec<T, run>{};
                    hf::store(at, epilogue.finish(values, epilogue.terms<run, together>(channel, channels), residual));
                }
            }
            hf::sync_wave();
            for_each_run(part, [&](int, int at, auto offset, bool inside) {
                if (inside) hf::store(out + offset, hf::load<Width>(strip + at));
            });
            hf::sync_wave();
        }
    }
};

template <class Sums, bool AlongFirst, int Width, int Woven, class FirstSpot, class SecondSpot>
HF_DEVICE auto sums_writer(FirstSpot first, SecondSpot second) {
    return SumsWriter<Sums, AlongFirst, Width, Woven, FirstSpot, SecondSpot>{first, second};
}
