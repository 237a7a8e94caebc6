// The statistics of a panel of outputs that a group of waves holds as it holds its sums (platform/tma.h): 64 channels
// by so many columns. A lane has two channels, and two columns in every eight. It shares its channels with three others.
#include "norm_sums.h"

namespace fused {

// Which of a lane's columns are part of the output. Bit 2 j + i is the i-th in the j-th eight.
struct OwnColumns {
    hf::u64 bits;
    int count;

    static HF_DEVICE int column(int bit) { return bit / 2 * 8 + hf::lane() % 4 * 2 + bit % 2; }

    static HF_DEVICE OwnColumns below(int end) {
        const int count = end / 8 * 2 + hf::min(hf::max(end % 8 - column(0), 0), 2);
        return {count ? ~0ull >> (64 - count) : 0, count};
    }

    template <class Keeps>
    HF_DEVICE void keep(Keeps keeps) {
        HF_NO_UNROLL for (int bit = 0; bit < 64 && bits >> bit; ++bit)
            if (bits >> bit & 1 && !keeps(column(bit))) bits ^= 1ull << bit, --count;
    }

    HF_DEVICE bool has(int bit) const { return hf::u32(bits >> bit / 32 * 32) & 1u << bit % 32; }
};

// One panel's share of a part. Two of the four lanes that share two channels each look after one of them.
struct PanelMoments {
    Moments* place;
    bool is_owner;
    Moments earlier{};

    // The panel has the first so many `channels` of the `partials`. If it `continues` the part, this thread has written that
    // before. It is read here, so that it arrives while the panel is stored.
    HF_DEVICE PanelMoments(Moments* partials, int channels, bool continues) {
        const int channel = hf::wave() % 4 * 16 + hf::lane() / 4 + 8 * (hf::lane() % 4);
        place = partials + channel, is_owner = hf::lane() % 4 < 2 && channel < channels;
        if (continues && is_owner) earlier = *place;
    }

    // In two passes over the registers. All of a wave must call it.
    template <int Eighths>
    HF_DEVICE void write(const hf::Vec<T, 4> (&outputs)[Eighths], OwnColumns own) {
        const auto sum_of = [&](auto term) {
            hf::Vec<float, 4> sums{};
            HF_UNROLL for (int j = 0; j < Eighths; ++j) {
                const auto wide = hf::convert<float>(outputs[j]);
                HF_UNROLL for (int i = 0; i < 4; ++i)
                    if (own.has(2 * j + i % 2)) sums[i] += term(wide[i], i / 2);
            }
            return hf::Vec<float, 2>{{hf::wave_sum<4>(sums[0] + sums[1]), hf::wave_sum<4>(sums[2] + sums[3])}};
        };
        const float count = hf::wave_sum<4>(own.count);
        hf::Vec<float, 2> firsts = sum_of([](float value, int) { return value; }), squares{};
        if constexpr (WITH_VARIANCE) {
            HF_UNROLL for (int c = 0; c < 2; ++c) firsts[c] *= hf::reciprocal(hf::max(count, 1.0f));
            squares = sum_of([&](float value, int c) { return (value - firsts[c]) * (value - firsts[c]); });
        }
        const int c = hf::lane() % 4;
        earlier.merge({count, c ? firsts[1] : firsts[0], c ? squares[1] : squares[0]});
        if (is_owner) *place = earlier;
    }

    // The same for what each lane has summed of its two channels.
    HF_DEVICE void write(const Moments (&sums)[2]) {
        Moments all[2] = {sums[0], sums[1]};
        HF_UNROLL for (int c = 0; c < 2; ++c) all[c].first = hf::wave_sum<4>(all[c].first), all[c].squares = hf::wave_sum<4>(all[c].squares);
        const int c = hf::lane() % 4;
        earlier.merge({0, c ? all[1].first : all[0].first, c ? all[1].squares : all[0].squares});
        if (is_owner) *place = earlier;
    }
};

// A lane's share of a panel's norm sums, if the problem has that step. They are taken as the panel is stored.
struct PanelNormSums {
    NormChannel saved[2];
    Moments sums[2] = {};

    // The panel starts at `first` of so many `channels`.
    HF_DEVICE PanelNormSums(const SavedNorm& norm, int first, int channels) {
        HF_UNROLL for (int c = 0; c < 2; ++c) saved[c] = norm.channel(hf::min(first + hf::wave() % 4 * 16 + hf::lane() / 4 + 8 * c, channels - 1));
    }

    HF_DEVICE void add(int eighth, const hf::Vec<T, 4>& outputs, const hf::Vec<T, 4>& inputs, OwnColumns own) {
        const auto gradients = hf::convert<float>(outputs), wide = hf::convert<float>(inputs);
        HF_UNROLL for (int i = 0; i < 4; ++i) saved[i / 2].add(sums[i / 2], gradients[i], wide[i], own.has(2 * eighth + i % 2));
    }
};

}  // namespace fused
