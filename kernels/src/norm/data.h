// The tensors that are as large as x, and the element-wise steps that follow a norm.
#include "common/activation.h"

constexpr bool stream_loads = STREAM & 1, stream_stores = STREAM & 2;
constexpr bool gated = BACKWARD && ACTIVATION != activation::None;
constexpr bool reads_bias = !BACKWARD || gated, reads_residual = RESIDUAL && reads_bias;

// A pointer to an operand that the problem lacks is never followed. Both residuals have the strides of `out`.
struct Data {
    const T* x;
    const T* dy;
    const T* residual;
    T* out;
    T* dresidual;
    Acc slope;  // leaky ReLU's

    HF_DEVICE Acc y(const Line& line, Acc x, Acc residual) const {
        const Acc value = before_activation(line, x, residual);
        return ACTIVATION == activation::None ? value : activation::value<ACTIVATION, T>(value, slope);
    }

    // The gradient at the activation's input.
    HF_DEVICE Acc gate(const Line& line, Acc x, Acc residual, Acc dy) const {
        return gated ? activation::gradient<ACTIVATION>(before_activation(line, x, residual), dy, slope) : dy;
    }

    HF_DEVICE static Acc before_activation(const Line& line, Acc x, Acc residual) {
        return RESIDUAL ? line.normalised(x) + residual : line.normalised(x);
    }
};

// The strides of a shape's axes are in these tensors.
constexpr int in_x = 0, in_out = 1, in_dy = 2;

// One access to each of the tensors. The window's offset is that in x.
template <int Count>
struct Place : Window<Count> {
    Index out, dy;

    HF_DEVICE static Place of(Window<Count> window) { return {window, window.offset, window.offset}; }
    HF_DEVICE static Place of(Offsets<3> at) { return {{at.in[in_x], 0, Count}, at.in[in_out], at.in[in_dy]}; }

    template <bool Once>
    HF_DEVICE void store(T* tensor, const hf::Vec<T, Count>& values) const {
        if (this->full()) {
            hf::store<Once>(tensor + out, values);
        } else {
            HF_UNROLL for (int e = 0; e < Count; ++e)
                if (this->has(e)) tensor[out + e] = values[e];
        }
    }
};
