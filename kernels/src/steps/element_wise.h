// A list of element-wise steps, which works in fp32 and rounds once, to T. solvers/steps/element_wise.py describes each
// step, and solvers/steps/arguments.py gives a list's build parameters and arguments.
#include "common/activation.h"
#include "platform/inverse_root.h"
#include "platform/prefetch.h"

// A list's FLAGS say which of these a kernel takes. `p` goes before their names.
#define STEP_IF_0(...)
#define STEP_IF_1(...) __VA_ARGS__
#define STEP_PASTED(flag) STEP_IF_##flag
#define STEP_IF(flag) STEP_PASTED(flag)
#define STEP_EXPANDED(macro, ...) macro(__VA_ARGS__)
#define STEP_PARAMETERS(List, p, scales, biases, norms, adds, gates, masks, multiplies, leaks)                           \
    STEP_IF(scales)(, const List::ScaleType* __restrict__ p##scale) STEP_IF(biases)(, const List::BiasType* __restrict__ p##bias) \
    STEP_IF(norms)(, const List::NormType* __restrict__ p##norm_scale, const List::NormType* __restrict__ p##norm_bias,  \
                   const List::NormType* __restrict__ p##norm_mean, const List::NormType* __restrict__ p##norm_variance) \
    STEP_IF(adds)(, const T* __restrict__ p##residual) STEP_IF(gates)(, const T* __restrict__ p##gate)                   \
    STEP_IF(masks)(, const T* __restrict__ p##activated)                                                                 \
    STEP_IF(norms)(, float p##epsilon) STEP_IF(multiplies)(, float p##factor) STEP_IF(leaks)(, float p##slope)
#define STEP_FIELDS(List, p, scales, biases, norms, adds, gates, masks, multiplies, leaks)                               \
    List{{STEP_IF(scales)(p##scale)}, {STEP_IF(biases)(p##bias)}, {STEP_IF(adds)(p##residual)}, {STEP_IF(leaks)(p##slope)}, \
         {STEP_IF(multiplies)(p##factor)}, {STEP_IF(gates)(p##gate)},                                                    \
         {STEP_IF(norms)(p##norm_scale, p##norm_bias, p##norm_mean, p##norm_variance, p##epsilon)}, {STEP_IF(masks)(p##activated)}}
#define NO_STEPS float, float, float, 0
#define NO_STEP_FLAGS 0, 0, 0, 0, 0, 0, 0, 0

// The factor and the addend of `Count` neighbouring channels.
template <int Count>
struct ChannelTerms {
    hf::Vec<float, Count> scale, bias;
};

namespace fused {

enum { Scale = 1, Bias, Batchnorm, Factor, Residual, Gate, Activate, Mask };

template <class ScaleT, class BiasT, class NormT, int Activation, int... Kinds>
struct ElementWise {
    using ScaleType = ScaleT;
    using BiasType = BiasT;
    using NormType = NormT;
    template <int Kind> static constexpr bool has = ((Kinds == Kind) || ...);
    static constexpr bool is_empty = sizeof...(Kinds) == 0, has_residual = has<Residual>, has_gate = has<Gate>, has_mask = has<Mask>;
    static constexpr bool has_terms = has<Scale> || has<Bias> || has<Batchnorm>, is_gate_alone = has_gate && sizeof...(Kinds) == 1;

    const ScaleT* scale;
    const BiasT* bias;
    const T* residual;  // it has the strides of the output
    float slope, factor;
    const T* gate;  // [image][channel]
    struct {
        const NormT *scale, *bias, *mean, *variance;
        float epsilon;
        bool is_folded;  // then these hold its terms
        const float *scales, *biases;
    } norm;
    const T* activated;  // it has the strides of the output

    // The steps of a part of the tensor that starts at a channel and at an offset.
    template <class Offset>
    HF_DEVICE ElementWise from(int channel, Offset offset) const {
        ElementWise part = *this;
        part.scale += has<Scale> * channel, part.bias += has<Bias> * channel, part.gate += has_gate * channel;
        part.residual += has_residual * offset, part.activated += has_mask * offset;
        if constexpr (has<Batchnorm>) {
            if (norm.is_folded) part.norm.scales += channel, part.norm.biases += channel;
            else part.norm.scale += channel, part.norm.bias += channel, part.norm.mean += channel, part.norm.variance += channel;
        }
        return part;
    }

    // The same steps with the terms of `count` channels from `first` on in LDS, which has 8 bytes for each of `most`.
    // The block's first so many `threads` call it, and a barrier must follow.
    HF_DEVICE ElementWise in_lds(float* lds, int first, int count, int most, unsigned threads = blockDim.x) const {
        ScaleT* scales = reinterpret_cast<ScaleT*>(lds);
        BiasT* biases = reinterpret_cast<BiasT*>(lds + most);
        for (int i = threadIdx.x; i < count; i += threads) {
            if constexpr (has<Batchnorm>) {
                const auto folded = terms<1>(first + i);
                lds[i] = folded.scale[0], lds[most + i] = folded.bias[0];
            } else {
                if (has<Scale>) scales[i] = scale[first + i];
                if (has<Bias>) biases[i] = bias[first + i];
            }
        }
        ElementWise near = *this;
        near.scale = scales - first, near.bias = biases - first;
        near.norm.is_folded = true, near.norm.scales = lds - first, near.norm.biases = lds + most - first;
        return near;
    }

    // `channel` is a multiple of `Width`. If a count of `channels` is given, those past it get an earlier one's terms.
    template <int Count, int Width = Count>
    HF_DEVICE ChannelTerms<Count> terms(int channel, int channels = 0) const {
        ChannelTerms<Count> terms{};
        HF_UNROLL for (int i = 0; i < Count; i += Width) {
            const int at = channels ? hf::min(channel + i, channels - Width) : channel + i;
            const auto read = [&](const auto* vector) { return hf::convert<float>(hf::load<Width>(vector + at)); };
            hf::Vec<float, Width> scales{}, biases{};
            if (has<Batchnorm> && norm.is_folded) {
                scales = read(norm.scales), biases = read(norm.biases);
            } else {
                if constexpr (has<Scale>) scales = read(scale);
                if constexpr (has<Bias>) biases = read(bias);
                if constexpr (has<Batchnorm>) {
                    const auto weights = read(norm.scale), shifts = read(norm.bias), means = read(norm.mean), variances = read(norm.variance);
                    HF_UNROLL for (int e = 0; e < Width; ++e) {
                        scales[e] = weights[e] * hf::inverse_root(variances[e] + norm.epsilon);
                        biases[e] = (biases[e] - means[e]) * scales[e] + shifts[e];
                    }
                }
            }
            HF_UNROLL for (int e = 0; e < Width; ++e) terms.scale[i + e] = scales[e], terms.bias[i + e] = biases[e];
        }
        return terms;
    }

    template <int Count, class Offset>
    HF_DEVICE hf::Vec<T, Count> residual_at(Offset offset, bool wanted = true) const {
        if constexpr (has_residual) return hf::load_if<Count>(wanted, residual + offset);
        else return {};
    }

    template <int Count, class Offset>
    HF_DEVICE hf::Vec<T, Count> activated_at(Offset offset) const {
        if constexpr (has_mask) return hf::load<Count>(activated + offset);
        else return {};
    }

    // The gates of `Count` elements in `Channels` channels: one, or one each. `place` is image * channels + channel.
    template <int Count, int Channels = Count, class Offset>
    HF_DEVICE hf::Vec<T, Count> gates_at(Offset place) const {
        hf::Vec<T, Count> gates{};
        if constexpr (has_gate) {
            const auto some = hf::load<Channels>(gate + place);
            HF_UNROLL for (int i = 0; i < Count; ++i) gates[i] = some[i / (Count / Channels)];
        }
        return gates;
    }

    template <int Kind>
    HF_DEVICE float step(float value, float channel_scale, float channel_bias, float other, float output) const {
        if constexpr (Kind == Scale) return value * channel_scale;
        else if constexpr (Kind == Bias) return has<Batchnorm> ? value : value + channel_bias;
        else if constexpr (Kind == Batchnorm) return value * channel_scale + channel_bias;
        else if constexpr (Kind == Factor) return value * factor;
        else if constexpr (Kind == Residual) return value + other;
        else if constexpr (Kind == Gate) return value * other;
        else if constexpr (Kind == Mask) return activation::gradient<Activation>(output, value, slope);
        else return activation::value<Activation, T>(value, slope);
    }

    // The values are those of `Channels` channels, each channel's together. `others` are their residuals or their gates.
    // A kernel that computes a mask also gives their `activated_at`.
    template <int Count, int Channels>
    HF_DEVICE hf::Vec<float, Count> apply(hf::Vec<float, Count> values, const ChannelTerms<Channels>& terms,
                                          const hf::Vec<T, Count>& others, const hf::Vec<T, Count>& outputs = {}) const {
        const auto wide = hf::convert<float>(others), wide_outputs = has_mask ? hf::convert<float>(outputs) : hf::Vec<float, Count>{};
        HF_UNROLL for (int i = 0; i < Count; ++i)
            ((values[i] = step<Kinds>(values[i], terms.scale[i / (Count / Channels)], terms.bias[i / (Count / Channels)], wide[i], wide_outputs[i])), ...);
        return values;
    }

    // The same, rounded.
    template <int Count, int Channels>
    HF_DEVICE hf::Vec<T, Count> finish(hf::Vec<float, Count> values, const ChannelTerms<Channels>& terms,
                                       const hf::Vec<T, Count>& others) const {
        return hf::convert<T>(apply(values, terms, others));
    }

    // Finishes and stores a run of the output that starts in `channel` and covers `Channels` channels: one, or one per sum.
    template <int Channels, int Count, class Offset>
    HF_DEVICE void store(T* output, Offset offset, int channel, const hf::Vec<float, Count>& sums) const {
        hf::store(output + offset, finish(sums, terms<Channels>(channel), residual_at<Count>(offset)));
    }

    // For a kernel that has long work before it stores: asks the cache for one channel's terms.
    HF_DEVICE void prefetch_term(int channel) const {
        if (has<Batchnorm> && norm.is_folded) return;
        if (has<Scale>) hf::prefetch(scale + channel);
        if (has<Bias>) hf::prefetch(bias + channel);
        if (has<Batchnorm>) {
            hf::prefetch(norm.scale + channel), hf::prefetch(norm.bias + channel);
            hf::prefetch(norm.mean + channel), hf::prefetch(norm.variance + channel);
        }
    }

    // The same for so many channels, shared among the block's threads.
    HF_DEVICE void prefetch_terms(int count) const {
        if (int(threadIdx.x) * 8 < count) prefetch_term(threadIdx.x * 8);
    }
};

}  // namespace fused
