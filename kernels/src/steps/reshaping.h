// The store steps that combine several values into one: a gated activation, and max pooling.
// solvers/steps/reshaping.py gives the build parameters of the one that the problem has.
#include "common/activation.h"

namespace fused {

#ifdef GLU_ACTIVATION
constexpr bool has_glu = true;
#else
constexpr bool has_glu = false;
#define GLU_ACTIVATION 0
#define GLU_GATE_FIRST 0
#endif

// From channels of the first half, and their likes in the second.
template <int Count>
HF_DEVICE hf::Vec<float, Count> glu(const hf::Vec<float, Count>& first, const hf::Vec<float, Count>& second) {
    hf::Vec<float, Count> product = GLU_GATE_FIRST ? second : first;
    HF_UNROLL for (int i = 0; i < Count; ++i) product[i] *= activation::value<GLU_ACTIVATION, T>(GLU_GATE_FIRST ? first[i] : second[i]);
    return product;
}

// The run of the output at a place, whose five axes are N, C, D, H and W. value(place) gives a run of the step's
// input, which has those `lengths`. With neither step, that is the output.
template <class Place, class Value>
HF_DEVICE auto combined(Place place, const Place& lengths, Value value) {
    using Run = decltype(value(place));
#ifdef POOL_WINDOW
    constexpr int count = sizeof(Run) / sizeof(float);
    constexpr int window[3] = {POOL_WINDOW}, strides[3] = {POOL_STRIDES}, pads[3] = {POOL_PADS};
    Run run;
    HF_UNROLL for (int i = 0; i < count; ++i) run[i] = -hf::infinity();
    // The nearest place stands in for padding, since it is in the window too. The loads then need no branch.
    const auto move = [&](Place& to, int axis, int tap) {
        const auto at = place.at[2 + axis] * strides[axis] - pads[axis] + tap, last = lengths.at[2 + axis] - 1;
        to.at[2 + axis] = at < 0 ? 0 : hf::min(at, last);
    };
    for (int tap = 0; tap < window[0] * window[1] * window[2]; ++tap) {
        Place from = place;
        move(from, 0, tap / window[2] / window[1]), move(from, 1, tap / window[2] % window[1]), move(from, 2, tap % window[2]);
        const Run other = value(from);
        HF_UNROLL for (int i = 0; i < count; ++i) run[i] = hf::max_or_nan(run[i], other[i]);
    }
#else
    Run run = value(place);
    if constexpr (has_glu) {
        place.at[1] += lengths.at[1] / 2;
        run = glu(run, value(place));
    }
#endif
    return run;
}

}  // namespace fused
