// What a batchnorm kernel is given, and how a channel's sums become its line, its statistics and its gradients.
//
// RUNNING is the type of the running statistics.

constexpr bool has_sums = MOMENTS || BACKWARD;
using Sums = hf::Either<!MOMENTS, Gradients, hf::Either<BACKWARD, MomentsAndGradients, Moments>>;

// Everything that is per channel. A pointer to an operand that the problem lacks is never followed.
struct Parameters {
    const SCALE* scale;
    const SCALE* bias;
    SCALE* dscale;
    SCALE* dbias;
    Acc* saved_mean;
    Acc* saved_inverse;
    RUNNING* running_mean;
    RUNNING* running_variance;
    Acc epsilon, average_factor;
    Index count;
    bool saved, running;

    HF_DEVICE Line line_from(Index channel, Acc mean, Acc inverse) const {
        return {mean, hf::convert<Acc>(scale[channel]) * inverse, reads_bias ? hf::convert<Acc>(bias[channel]) : 0};
    }

    // What summing must know of a channel's line: nothing, unless its statistics are given.
    HF_DEVICE Line line_to_sum(Index channel) const {
        return MOMENTS ? Line{} : line_from(channel, saved_mean[channel], saved_inverse[channel]);
    }

    HF_DEVICE void write_statistics(Index channel, Moments sums, Acc inverse) const {
        if (running) {
            const Acc old_mean = hf::convert<Acc>(running_mean[channel]), rest = 1 - average_factor;
            const Acc old_variance = hf::convert<Acc>(running_variance[channel]);
            const Acc unbiased = sums.variance(hf::max<Index>(count - 1, 1));
            running_mean[channel] = hf::convert<RUNNING>(rest * old_mean + average_factor * sums.mean);
            running_variance[channel] = hf::convert<RUNNING>(rest * old_variance + average_factor * unbiased);
        }
        if (saved) {
            saved_mean[channel] = sums.mean;
            saved_inverse[channel] = inverse;
        }
    }

    // Of all the threads that ask for a channel's line, one `writes` its statistics or gradients.
    HF_DEVICE Line line(Index channel, Sums sums, bool writes) const {
        Line line = line_from(channel, 0, 1);  // so that these loads do not wait for the root
#if MOMENTS
        const Acc mean = sums.mean, inverse = inverse_root(sums.variance(count) + epsilon);
#else
        const bool is_saved = BACKWARD || saved;
        const Acc mean = is_saved ? saved_mean[channel] : hf::convert<Acc>(running_mean[channel]);
        const Acc spread = is_saved ? saved_inverse[channel] : hf::convert<Acc>(running_variance[channel]);
        const Acc inverse = is_saved ? spread : inverse_root(spread + epsilon);
#endif
        line.mean = mean;
        line.slope *= inverse;
#if BACKWARD
        if (writes) {
            dbias[channel] = hf::convert<SCALE>(sums.dy);
            dscale[channel] = hf::convert<SCALE>(sums.products * inverse);
        }
        const Acc share = line.slope / Acc(count);
        line.x_slope = -share * (sums.products * inverse) * inverse;
        line.constant = -share * sums.dy;
#elif MOMENTS
        if (writes) write_statistics(channel, sums, inverse);
#endif
        return line;
    }
};

// One launch's share of the work. A block takes one slice, `per_slice` items, of its channels. It gets their sums from
// that slice or by merging `partials_in` rows of partial sums, and then stores them as such a row or `applies` them.
struct Pass {
    Index per_slice, slices, partials_in, applies, across, lag;
};

struct Job {
    Data data;
    const Sums* partials_in;
    Sums* partials_out;
    Parameters parameters;
};
