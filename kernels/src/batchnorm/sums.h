// The arithmetic of batchnorm: what is summed over a channel, and how the sums become outputs.
//
// T, SCALE and ACC are the types of the data, the scales and the statistics. BACKWARD picks the gradients. With
// MOMENTS the mean and the variance come from the batch; without, they are inputs.
#include "platform/reciprocal.h"

using Acc = ACC;
constexpr bool has_sums = MOMENTS || BACKWARD;

HF_DEVICE float inverse_root(float value) { return 1 / sqrtf(value); }
HF_DEVICE double inverse_root(double value) { return 1 / sqrt(value); }

// Deviations are always taken from the mean so far, so nothing large is ever subtracted from something large.
struct Sums {
#if MOMENTS
    Acc count, mean, squares;  // squares is the sum of (x - mean)^2
#endif
#if BACKWARD
    Acc dy, products;  // products is the sum of dy * (x - mean)
#endif
};

HF_DEVICE Sums merge(Sums a, Sums b) {
#if MOMENTS
    const Acc count = a.count + b.count, gap = b.mean - a.mean;
    const Acc step = a.count == 0 ? gap : gap * (b.count * hf::reciprocal(count));
    a.squares += b.squares + step * a.count * gap;
    a.mean += step;
    a.count = count;
#if BACKWARD
    a.products += (gap - step) * b.dy - step * a.dy;
#endif
#endif
#if BACKWARD
    a.dy += b.dy;
    a.products += b.products;
#endif
    return a;
}

// A few elements, summed about a pivot: the saved mean, or else the mean so far, which starts as a first element.
struct Batch {
    Acc deviations, squares, dy, products;

    HF_DEVICE void add(Acc deviation, Acc gradient) {
        deviations += deviation;
        squares += deviation * deviation;
        dy += gradient;
        products += gradient * deviation;
    }

    // `count` includes this batch.
    HF_DEVICE void join(Sums& sums, Acc& pivot, Acc count) const {
#if BACKWARD
        sums.dy += dy;
        sums.products += products;
#endif
#if MOMENTS
        const Acc step = deviations * hf::reciprocal(hf::max<Acc>(count, 1));
        sums.count = count;
        sums.mean = pivot += step;
        sums.squares += squares - step * deviations;
#if BACKWARD
        sums.products -= step * sums.dy;
#endif
#endif
    }
};

// The output of one channel as a function of its inputs.
struct alignas(16) Line {
    Acc mean, slope, offset, dy_slope;

    HF_DEVICE Acc at(Acc x, Acc dy) const { return (x - mean) * slope + (BACKWARD ? dy * dy_slope + offset : offset); }
};

// Everything that is per channel. A pointer to an operand that the problem lacks is never followed.
struct Parameters {
    const SCALE* scale;
    SCALE* bias;  // dbias in the backward direction
    SCALE* dscale;
    Acc* mean;  // given or saved
    Acc* spread;  // the variance or, if `saved`, 1 / sqrt(variance + epsilon)
    Acc* running_mean;
    Acc* running_variance;
    Acc epsilon, average_factor;
    Index count;
    bool saved, running;

    // Of all the threads that ask for a channel's line, one `writes` its statistics or gradients.
    HF_DEVICE Line line(Index channel, Sums sums, bool writes) const {
        const Acc factor = hf::convert<Acc>(scale[channel]), offset = BACKWARD ? 0 : hf::convert<Acc>(bias[channel]);
#if MOMENTS
        const Acc centre = sums.mean, squares = sums.squares < 0 ? 0 : sums.squares;
        const Acc inverse = inverse_root(squares / Acc(count) + epsilon);
#else
        const Acc centre = mean[channel], given = spread[channel];
        const Acc inverse = BACKWARD || saved ? given : inverse_root(given + epsilon);
#endif
#if BACKWARD
        if (writes) {
            bias[channel] = hf::convert<SCALE>(sums.dy);
            dscale[channel] = hf::convert<SCALE>(sums.products * inverse);
        }
        const Acc share = factor * inverse / Acc(count);
        return {centre, -share * (sums.products * inverse) * inverse, -share * sums.dy, factor * inverse};
#else
#if MOMENTS
        if (writes && saved) {
            mean[channel] = centre;
            spread[channel] = inverse;
        }
        if (writes && running) {
            const Acc unbiased = squares / Acc(hf::max<Index>(count - 1, 1)), rest = 1 - average_factor;
            const Acc old_mean = running_mean[channel], old_variance = running_variance[channel];
            running_mean[channel] = rest * old_mean + average_factor * centre;
            running_variance[channel] = rest * old_variance + average_factor * unbiased;
        }
#endif
        return {centre, factor * inverse, offset, 0};
#endif
    }
};

// One launch's share of the work. A block takes one slice, `per_slice` items, of its channels. It gets their sums from
// that slice or by merging `partials_in` rows of partial sums, and then stores them as such a row or `applies` them.
struct Pass {
    Index per_slice, slices, partials_in, applies, across, lag;
};

// What every kernel is given.
struct Job {
    const T* x;
    const T* dy;
    T* out;
    const Sums* partials_in;
    Sums* partials_out;
    Parameters parameters;
};

// A vector of x, and of dy if there is one.
template <int Count>
struct Inputs {
    Loaded<T, Count> x, dy;

    template <bool Once>
    HF_DEVICE void load_if(bool wanted, const Job& job, Index in_x, Index in_dy) {
        x.template load_if<Once>(wanted, job.x + in_x);
        dy.template load_if<Once>(BACKWARD && wanted, job.dy + in_dy);
    }
};
