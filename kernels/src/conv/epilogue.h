// How a convolution's fp32 sums become its output: y = activation(scale * sum + bias + residual), rounded once.
//
// Every kernel that stores y does so through `Epilogue`. It ends its parameters with EPILOGUE_PARAMETERS, which are
// the fields that the problem has, and gets them as GIVEN_EPILOGUE. For a bare problem only the rounding is left.
// solvers/conv/epilogue.py gives the matching build parameters and arguments.
#include "common/activation.h"
#include "platform/prefetch.h"

#ifndef ACTIVATION
#define ACTIVATION 0
#define WITH_SCALE 0
#define WITH_BIAS 0
#define WITH_RESIDUAL 0
#define WITH_SLOPE 0
#define BIAS_T float
#endif

#define EPILOGUE_IF_0(...)
#define EPILOGUE_IF_1(...) __VA_ARGS__
#define EPILOGUE_PASTE(flag) EPILOGUE_IF_##flag
#define EPILOGUE_IF(flag) EPILOGUE_PASTE(flag)
#define EPILOGUE_PARAMETERS                                                                                           \
    EPILOGUE_IF(WITH_SCALE)(, const float* __restrict__ scale) EPILOGUE_IF(WITH_BIAS)(, const BIAS_T* __restrict__ bias) \
    EPILOGUE_IF(WITH_RESIDUAL)(, const T* __restrict__ residual) EPILOGUE_IF(WITH_SLOPE)(, float slope)
#define GIVEN_EPILOGUE                                                                                   \
    Epilogue{{EPILOGUE_IF(WITH_SCALE)(scale)}, {EPILOGUE_IF(WITH_BIAS)(bias)}, {EPILOGUE_IF(WITH_RESIDUAL)(residual)}, \
             {EPILOGUE_IF(WITH_SLOPE)(slope)}}

// The scale and the bias of `Count` neighbouring channels.
template <int Count>
struct ChannelTerms {
    hf::Vec<float, Count> scale, bias;
};

struct Epilogue {
    static constexpr bool has_residual = WITH_RESIDUAL;
    const float* scale;
    const BIAS_T* bias;
    const T* residual;  // it has the strides of y
    float slope;

    // The epilogue of a part of y that starts at a channel and at an offset.
    template <class Offset>
    HF_DEVICE Epilogue from(int channel, Offset offset) const {
        return {scale + WITH_SCALE * channel, bias + WITH_BIAS * channel, residual + WITH_RESIDUAL * offset, slope};
    }

    // The same epilogue with the terms of `count` channels from `first` on in LDS, which has 8 bytes for each of `most`.
    // A barrier must follow.
    HF_DEVICE Epilogue in_lds(float* lds, int first, int count, int most) const {
        BIAS_T* biases = reinterpret_cast<BIAS_T*>(lds + most);
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            if (WITH_SCALE) lds[i] = scale[first + i];
            if (WITH_BIAS) biases[i] = bias[first + i];
        }
        return {lds - first, biases - first, residual, slope};
    }

    // `channel` is a multiple of `Width`. If a count of `channels` is given, those past it get an earlier one's terms.
    template <int Count, int Width = Count>
    HF_DEVICE ChannelTerms<Count> terms(int channel, int channels = 0) const {
        ChannelTerms<Count> terms{};
        HF_UNROLL for (int i = 0; i < Count; i += Width) {
            const int at = channels ? hf::min(channel + i, channels - Width) : channel + i;
            hf::Vec<float, Width> scales{}, biases{};
            if constexpr (WITH_SCALE) scales = hf::load<Width>(scale + at);
            if constexpr (WITH_BIAS) biases = hf::convert<float>(hf::load<Width>(bias + at));
            HF_UNROLL for (int e = 0; e < Width; ++e) terms.scale[i + e] = scales[e], terms.bias[i + e] = biases[e];
        }
        return terms;
    }

    template <int Count, class Offset>
    HF_DEVICE hf::Vec<T, Count> residual_at(Offset offset, bool wanted = true) const {
        if constexpr (has_residual) return hf::load_if<Count>(wanted, residual + offset);
        else return {};
    }

    // The sums are those of `Channels` channels, each channel's together.
    template <int Count, int Channels>
    HF_DEVICE hf::Vec<T, Count> finish(hf::Vec<float, Count> sums, const ChannelTerms<Channels>& terms,
                                       const hf::Vec<T, Count>& residuals) const {
        const auto wide = hf::convert<float>(residuals);
        HF_UNROLL for (int i = 0; i < Count; ++i) {
            if (WITH_SCALE) sums[i] *= terms.scale[i / (Count / Channels)];
            if (WITH_BIAS) sums[i] += terms.bias[i / (Count / Channels)];
            if (WITH_RESIDUAL) sums[i] += wide[i];
            sums[i] = activation::value<ACTIVATION, T>(sums[i], slope);
        }
        return hf::convert<T>(sums);
    }

    // Finishes and stores a run of y that starts in `channel` and covers `Channels` channels: one, or one per sum.
    template <int Channels, int Count, class Offset>
    HF_DEVICE void store(T* y, Offset offset, int channel, const hf::Vec<float, Count>& sums) const {
        hf::store(y + offset, finish(sums, terms<Channels>(channel), residual_at<Count>(offset)));
    }

    // For a kernel that has long work before it stores: asks the cache for one channel's terms.
    HF_DEVICE void prefetch_term(int channel) const {
        if (WITH_SCALE) hf::prefetch(scale + channel);
        if (WITH_BIAS) hf::prefetch(bias + channel);
    }

    // The same for so many channels, shared among the block's threads.
    HF_DEVICE void prefetch_terms(int count) const {
        if (int(threadIdx.x) * 8 < count) prefetch_term(threadIdx.x * 8);
    }
};
