// The mean and, WITH_VARIANCE, the variance of a channel's outputs, as they are stored.
//
// A kernel gives each share of the elements a `Moments`, and writes it to partials[image][part][channel]. There is one
// image unless PER_IMAGE. Every part is written, with a count of 0 if it is empty. `merging_step` in
// solvers/steps/launches.py then merges the parts in a fixed order, so the bits do not depend on timing.
//
// A kernel ends its parameters with STATISTICS_PARAMETERS, and gets them as GIVEN_PARTIALS. One that may have a single
// part, and then needs no merging, takes STATISTICS_OUTPUT_PARAMETERS instead, from `statistics_output`.
#include "platform/reciprocal.h"

#ifndef IN_PARTS
#define IN_PARTS 1
#endif

#ifndef NORM_SUMS
#define NORM_SUMS 0
#endif

#ifndef STATISTIC
#define STATISTIC float  // the type in which they are written
#endif

#ifdef WITH_VARIANCE
#define STATISTICS_PARAMETERS , fused::Moments* __restrict__ partials
#define GIVEN_PARTIALS partials
#define STATISTICS_OUTPUT_PARAMETERS STATISTICS_PARAMETERS, STATISTIC* mean, STATISTIC* variance
#define GIVEN_STATISTICS_OUTPUT {partials, mean, variance}
#else
#define WITH_VARIANCE 0
#define PER_IMAGE 0
#define NO_STATISTICS
#define STATISTICS_PARAMETERS
#define GIVEN_PARTIALS nullptr
#define STATISTICS_OUTPUT_PARAMETERS
#define GIVEN_STATISTICS_OUTPUT {}
#endif

namespace fused {

#ifdef NO_STATISTICS
constexpr bool has_statistics = false;
#else
constexpr bool has_statistics = true;
#endif

// Deviations are taken from the mean so far, so nothing large is subtracted from something large. A mean that is
// wanted alone is a plain sum, in which an infinity stays one. With NORM_SUMS, `first` and `squares` are the two plain
// sums of norm_sums.h.
struct alignas(16) Moments {
    float count, first, squares;  // `first` is the mean WITH_VARIANCE, and else the sum. `squares` sums (value - mean)^2.

    // What the deviations of the next values are taken from. `value` is one of them.
    HF_DEVICE float pivot(float value) const { return !WITH_VARIANCE ? 0 : count == 0 ? value : first; }

    // Takes in so many more values, by the sum of their deviations from the pivot and the sum of those squared.
    HF_DEVICE void add(float more, float pivot, float deviations, float squared) {
        count += more;
        if constexpr (WITH_VARIANCE) {
            const float step = deviations * hf::reciprocal(hf::max(count, 1.0f));
            first = pivot + step;
            squares += squared - step * deviations;
        } else {
            first += deviations;
        }
    }

    HF_DEVICE void merge(const Moments& other) {
        if constexpr (WITH_VARIANCE) {
            const float gap = other.first - first, step = gap * (other.count * hf::reciprocal(count + other.count));
            if (count == 0) first = other.first, squares = other.squares;
            else if (other.count != 0) first += step, squares += other.squares + step * count * gap;
        } else {
            first += other.first;
            if (NORM_SUMS) squares += other.squares;
        }
        count += other.count;
    }

    // Merges with the lane whose number differs by `mask`. All lanes of the wave must call it.
    HF_DEVICE void merge_lane(int mask) {
        merge({hf::shuffle_xor(count, mask), hf::shuffle_xor(first, mask), WITH_VARIANCE || NORM_SUMS ? hf::shuffle_xor(squares, mask) : 0});
    }

    // Rounding can leave a constant's squares just below zero.
    HF_DEVICE void write(STATISTIC* mean, STATISTIC* variance, hf::i64 place) const {
        mean[place] = hf::convert<STATISTIC>(WITH_VARIANCE || NORM_SUMS ? first : first / count);
        if (NORM_SUMS) variance[place] = hf::convert<STATISTIC>(squares);
        if (WITH_VARIANCE) variance[place] = hf::convert<STATISTIC>((squares < 0 ? 0 : squares) / count);
    }
};

struct StatisticsOutput {
    Moments* partials;
    STATISTIC *mean, *variance;

    HF_DEVICE void write(const Moments& moments, hf::i64 place) const {
        if (IN_PARTS) partials[place] = moments;
        else moments.write(mean, variance, place);
    }
};

// Merges the values of all threads that are a multiple of `Lanes` apart, for the first `Lanes` threads.
// `shared` is LDS for one value of each thread. All of the block's threads must call it.
template <int Threads, int Lanes>
HF_DEVICE Moments merged_in_block(Moments own, Moments* shared) {
    HF_UNROLL for (int mask = Lanes; mask < HF_WAVE; mask *= 2) own.merge_lane(mask);
    __syncthreads();
    shared[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < Lanes)
        HF_UNROLL for (int other = HF_WAVE; other < Threads; other += HF_WAVE) own.merge(shared[threadIdx.x + other]);
    return own;
}

}  // namespace fused
