// What a group norm kernel is given. A pointer to an operand that the problem lacks is never followed.

struct Statistics {
    Acc mean, inverse;
};

// Groups are numbered through all the samples.
struct Job {
    Data data;
    const T* shift;  // [sample][channel]
    const SCALE* scale;
    const SCALE* bias;
    SCALE* dscale;
    SCALE* dbias;
    Acc* saved_mean;
    Acc* saved_inverse;
    // Partial sums. For each group, one from every tile that shares it, and then each group's total if they are merged.
    Moments* moments;
    Gradients* gradients;
    // For each channel, the parts of dbias and dscale from every slice of every sample.
    Gradients* parameter_parts;
    int* counters;
    Acc epsilon;
    bool saved;

    // Of all the threads that ask for a group's statistics, one `writes` them, if they are to be saved.
    HF_DEVICE Statistics statistics(const Shape& shape, Index group, Moments sums, bool writes) const {
        const Acc inverse = inverse_root(sums.variance(shape.group_channels.value * shape.positions) + epsilon);
        if (!BACKWARD && saved && writes) {
            saved_mean[group] = sums.mean;
            saved_inverse[group] = inverse;
        }
        return {sums.mean, inverse};
    }

    HF_DEVICE Statistics given_statistics(Index group) const { return {saved_mean[group], saved_inverse[group]}; }

    // A channel's line, but for the statistics: `normalise` adds those.
    HF_DEVICE Line affine(const Shape& shape, Index sample, Index channel) const {
        const Acc centre = SHIFTED ? -hf::convert<Acc>(shift[sample * shape.channels + channel]) : 0;
        return {centre, hf::convert<Acc>(scale[channel]), reads_bias ? hf::convert<Acc>(bias[channel]) : 0};
    }

    // Here the products have been multiplied by the inverse deviation.
    HF_DEVICE void write_parameters(Index channel, Gradients sums) const {
        dbias[channel] = hf::convert<SCALE>(sums.dy);
        dscale[channel] = hf::convert<SCALE>(sums.products);
    }
};

HF_DEVICE void normalise(Line& line, Statistics statistics) {
    line.mean = SHIFTED ? line.mean + statistics.mean : statistics.mean;
    line.slope *= statistics.inverse;
}

#if BACKWARD
// A channel's sums as they count towards its group's.
HF_DEVICE Gradients weighted(Gradients sums, const Line& line) { return {sums.dy * line.slope, sums.products * line.slope}; }

// Completes a line from its group's weighted sums.
HF_DEVICE void differentiate(Line& line, const Shape& shape, Gradients sums, Acc inverse) {
    const Acc share = -1 / Acc(shape.group_channels.value * shape.positions);
    line.x_slope = share * sums.products * inverse * inverse;
    line.constant = share * sums.dy;
}
#endif

#define GROUPNORM_KERNEL(name, ...)                                                                                  \
    HF_KERNEL(name, THREADS, const T* __restrict__ x, const T* __restrict__ dy_or_shift, T* __restrict__ out,        \
              const SCALE* __restrict__ scale, const SCALE* __restrict__ bias, SCALE* dscale, SCALE* dbias,          \
              Acc* saved_mean, Acc* saved_inverse, Moments* moments, Gradients* gradients,                           \
              Gradients* parameter_parts, int* counters, Acc epsilon, Acc slope, int saved, Shape given) {           \
        const Job job{{x, dy_or_shift, nullptr, out, nullptr, slope}, dy_or_shift, scale, bias, dscale, dbias,       \
                      saved_mean, saved_inverse, moments, gradients, parameter_parts, counters, epsilon, saved != 0}; \
        SHAPE_OF(Shape, given);                                                                                      \
        __VA_ARGS__;                                                                                                 \
    }
