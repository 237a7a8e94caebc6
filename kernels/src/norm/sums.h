// The arithmetic that the norms share: what is summed, and how an element becomes an output.
//
// T, SCALE and ACC are the types of the data, the scales and the statistics. BACKWARD picks the gradients. With
// MOMENTS the mean and the variance come from x; without, they are inputs. RESIDUAL and ACTIVATION follow the norm.
// SHIFTED adds a value to each channel of each sample of x first. Until it gets its statistics, a `Line` then has that
// value's negative as its mean.
#include "platform/reciprocal.h"

#ifndef SHIFTED
#define SHIFTED 0
#endif

using Acc = ACC;

HF_DEVICE float inverse_root(float value) { return 1 / sqrtf(value); }
HF_DEVICE double inverse_root(double value) { return 1 / sqrt(value); }

// Deviations are always taken from the mean so far, so nothing large is ever subtracted from something large.
struct Moments {
    Acc count, mean, squares;  // squares is the sum of (x - mean)^2

    // Rounding can leave a constant's squares just below zero.
    HF_DEVICE Acc variance(Index over) const { return (squares < 0 ? 0 : squares) / Acc(over); }
};

// Here dy is the gradient at the norm's own output, ahead of the activation.
struct Gradients {
    Acc dy, products;  // products is the sum of dy * (x - mean)
};

struct MomentsAndGradients : Moments, Gradients {};

template <class State> constexpr bool has_moments = !hf::same<State, Gradients>;
template <class State> constexpr bool has_gradients = !hf::same<State, Moments>;

template <class State>
HF_DEVICE State merge(State a, State b) {
    if constexpr (has_moments<State>) {
        const Acc count = a.count + b.count, gap = b.mean - a.mean;
        const Acc step = a.count == 0 ? gap : gap * (b.count * hf::reciprocal(count));
        a.squares += b.squares + step * a.count * gap;
        a.mean += step;
        a.count = count;
        if constexpr (has_gradients<State>) a.products += (gap - step) * b.dy - step * a.dy;
    }
    if constexpr (has_gradients<State>) {
        a.dy += b.dy;
        a.products += b.products;
    }
    return a;
}

// A few elements, summed about a pivot: the known mean, or else the mean so far, which starts as a first element.
struct Batch {
    Acc deviations, squares, dy, products;

    HF_DEVICE void add(Acc deviation, Acc gradient) {
        deviations += deviation;
        squares += deviation * deviation;
        dy += gradient;
        products += gradient * deviation;
    }

    // `count` includes this batch.
    template <class State>
    HF_DEVICE void join(State& sums, Acc& pivot, Acc count) const {
        if constexpr (has_gradients<State>) {
            sums.dy += dy;
            sums.products += products;
        }
        if constexpr (has_moments<State>) {
            const Acc step = deviations * hf::reciprocal(hf::max<Acc>(count, 1));
            sums.count = count;
            sums.mean = pivot += step;
            sums.squares += squares - step * deviations;
            if constexpr (has_gradients<State>) sums.products -= step * sums.dy;
        }
    }
};

// The outputs of one channel as functions of its inputs.
struct alignas(BACKWARD ? sizeof(Acc) : 16) Line {
    Acc mean, slope, offset;
#if BACKWARD
    Acc x_slope, constant;

    HF_DEVICE Acc dx(Acc x, Acc dy) const { return (x - mean) * x_slope + (dy * slope + constant); }
#endif

    HF_DEVICE Acc normalised(Acc x) const { return (x - mean) * slope + offset; }
};
