// The activations and their derivatives, in fp32, as PyTorch defines them. A NaN stays a NaN.
//
// `Kind` is an index into ACTIVATIONS in solvers/common/activation.py. The reference beside it states the error allowed.
#include "platform/exponential.h"
#include "platform/extrema.h"
#include "platform/reciprocal.h"

namespace activation {

enum { None, Relu, Relu6, LeakyRelu, Silu, Gelu, GeluTanh, Hardswish, Sigmoid };

constexpr float log2_e = 1.44269504f;
// GELU's tanh form is x * logistic(x * (linear + cubic * x^2)).
constexpr float tanh_linear = 1.59576912f, tanh_cubic = 0.0713548163f;

HF_DEVICE float logistic(float x) { return hf::reciprocal(1 + hf::power_of_two(-log2_e * x)); }
HF_DEVICE float silu_of_twice(float half) { return half * hf::quick_tanh(half) + half; }
HF_DEVICE float gaussian(float x) { return hf::power_of_two(-0.5f * log2_e * x * x); }

// The standard normal distribution function, by formula 26.2.17 of Abramowitz and Stegun. It is within 7.5e-8.
HF_DEVICE float normal_below(float x) {
    const float t = hf::reciprocal(1 + 0.2316419f * fabsf(x));
    const float series = t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f))));
    const float tail = series * gaussian(x);
    return x < 0 ? tail : 1 - tail;
}

HF_DEVICE float clamp(float x, float most) { return -hf::max_or_nan(-hf::max_or_nan(x, 0), -most); }

// `Result` is the type that the value will be rounded to.
template <int Kind, class Result>
HF_DEVICE float value(float x, float slope = 0) {
    if constexpr (Kind == Relu) return hf::max_or_nan(x, 0);
    else if constexpr (Kind == Relu6) return clamp(x, 6);
    else if constexpr (Kind == LeakyRelu) return x > 0 ? x : x * slope;
    else if constexpr (Kind == Silu && hf::has_quick_tanh && sizeof(Result) == 2) return silu_of_twice(0.5f * x);
    else if constexpr (Kind == Silu) return x * logistic(x);
    else if constexpr (Kind == Gelu) return x * normal_below(x);
    else if constexpr (Kind == GeluTanh) return x * logistic(x * (tanh_linear + tanh_cubic * x * x));
    else if constexpr (Kind == Hardswish) return x * clamp(x * (1.0f / 6) + 0.5f, 1);
    else if constexpr (Kind == Sigmoid) return logistic(x);
    else return x;
}

// At the activation's input `x`, where it is not off.
template <int Kind>
HF_DEVICE float derivative(float x, float slope = 0) {
    if constexpr (Kind == LeakyRelu) return x > 0 ? 1 : slope;
    else if constexpr (Kind == Gelu) return normal_below(x) + x * 0.398942280f * gaussian(x);
    else if constexpr (Kind == Hardswish) return x < 3 ? x * (1.0f / 3) + 0.5f : 1;
    else if constexpr (Kind == GeluTanh) {
        const float s = logistic(x * (tanh_linear + tanh_cubic * x * x));
        return s + x * s * (1 - s) * (tanh_linear + 3 * tanh_cubic * x * x);
    } else if constexpr (Kind == Silu || Kind == Sigmoid) {
        const float s = logistic(x);
        return Kind == Silu ? s + x * s * (1 - s) : s * (1 - s);
    } else return 1;
}

// The gradient at the activation's input. Where the activation is off it is 0, even if dy is infinite or a NaN.
template <int Kind>
HF_DEVICE float gradient(float x, float dy, float slope = 0) {
    const bool off = Kind == Relu ? x <= 0 : Kind == Relu6 ? x <= 0 || x >= 6 : Kind == Hardswish && x <= -3;
    return off ? 0 : dy * derivative<Kind>(x, slope);
}

}  // namespace activation
