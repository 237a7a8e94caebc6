// The sums that a batchnorm's backward pass needs of a gradient (`NormSums` in solvers/steps/gradients.py). They travel
// as `Moments`, through the partials and the merging of statistics.h.
//
// A kernel's NORM_SUMS_PARAMETERS come last, and it gets them as GIVEN_NORM.
#include "statistics.h"

#if !NORM_SUMS
#define SUMS_AFTER_RELU 0
#define NORM_SUMS_PARAMETERS
#define GIVEN_NORM {}
#elif SUMS_AFTER_RELU
#define NORM_SUMS_PARAMETERS , const T* norm_input, const float* saved_mean, const float* saved_inverse, const float* norm_scale, const float* norm_bias
#define GIVEN_NORM {norm_input, saved_mean, saved_inverse, norm_scale, norm_bias}
#else
#define NORM_SUMS_PARAMETERS , const T* norm_input, const float* saved_mean
#define GIVEN_NORM {norm_input, saved_mean}
#endif

namespace fused {

struct NormChannel {
    float mean, scale, bias;

    // Takes in an element of the gradient, and the norm's input at the same place. Both may be anything unless it `exists`.
    HF_DEVICE void add(Moments& sums, float gradient, float input, bool exists) const {
        const float centred = input - mean;
        if (SUMS_AFTER_RELU && centred * scale + bias <= 0) gradient = 0;
        if (exists) sums.first += gradient, sums.squares += gradient * centred;
    }
};

struct SavedNorm {
    const T* input;  // it has the strides of the gradient
    const float *mean, *inverse, *scale, *bias;

    HF_DEVICE NormChannel channel(int at) const {
        if constexpr (SUMS_AFTER_RELU) return {mean[at], inverse[at] * scale[at], bias[at]};
        else return {NORM_SUMS ? mean[at] : 0};
    }
};

}  // namespace fused
