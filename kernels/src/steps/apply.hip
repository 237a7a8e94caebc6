// A list of steps as a launch of its own, from one tensor to another or in place. The shape is an argument.
// A run is WIDTH elements that are contiguous in both, along the channels or else along the width. A thread takes
// TOGETHER runs that lie evenly apart along the width. They share one place's divisions, terms and gates, and their loads
// are all in flight at once.
#include "platform/instruction_order.h"
#include "epilogue.h"
#include "reshaping.h"

using Index = INDEX;
using Count = hf::Either<sizeof(Index) == 4, hf::u32, hf::u64>;
constexpr int run_channels = ALONG_CHANNELS ? WIDTH : 1;

struct Axes { Index at[5]; };  // N, C, D, H and W

struct Form {
    Axes lengths, strides;

    HF_DEVICE Index offset_of(const Axes& place) const {
        Index offset = 0;
        HF_UNROLL for (int axis = 0; axis < 5; ++axis) offset += place.at[axis] * strides.at[axis];
        return offset;
    }
};

// With PADDED, the source starts so far into the target on each axis of the image.
// A thread's runs are `gap` elements apart, and so its first one lies in the target's first `gap` columns.
struct Shape {
    Form source, target;
    Index before[3], gap, threads;

    HF_DEVICE Axes first_place(Count thread) const {
        constexpr int orders[2][5] = {{4, 3, 2, 1, 0}, {1, 4, 3, 2, 0}};
        Axes place;
        HF_UNROLL for (int i = 0; i < 4; ++i) {
            const int axis = orders[ALONG_CHANNELS][i], width = i ? 1 : WIDTH;
            const Count length = Count(axis == 4 ? gap : target.lengths.at[axis]) / width;
            const Count rest = length == 1 ? thread : thread < length ? 0 : thread / length;
            place.at[axis] = (thread - rest * length) * width, thread = rest;
        }
        place.at[0] = thread;
        return place;
    }
};

using Runs = hf::Vec<float, TOGETHER * WIDTH>;

// A thread's runs after the element-wise steps. The last run of the row stands in for one that lies outside the source,
// so that no load waits behind a branch.
HF_DEVICE Runs stepped_runs(const T* source, const Shape& shape, const Epilogue& list, Axes place) {
    const Count first = place.at[4], last = shape.source.lengths.at[4] - WIDTH / run_channels;
    hf::Vec<T, WIDTH> given[TOGETHER], residuals[TOGETHER], activated[TOGETHER];
    HF_UNROLL for (int i = 0; i < TOGETHER; ++i) {
        place.at[4] = hf::min(first + i * Count(shape.gap), last);
        given[i] = hf::load<WIDTH>(source + shape.source.offset_of(place));
        residuals[i] = list.residual_at<WIDTH>(shape.target.offset_of(place));
        activated[i] = list.activated_at<WIDTH>(shape.target.offset_of(place));
    }
    const auto terms = list.terms<run_channels>(int(place.at[1]));
    const auto gates = list.gates_at<WIDTH, run_channels>(place.at[0] * shape.source.lengths.at[1] + place.at[1]);
    hf::keep_order();
    Runs runs;
    HF_UNROLL for (int i = 0; i < TOGETHER; ++i) {
        const auto run = list.apply(hf::convert<float>(given[i]), terms, Epilogue::has_gate ? gates : residuals[i], activated[i]);
        HF_UNROLL for (int e = 0; e < WIDTH; ++e) runs[i * WIDTH + e] = run[e];
    }
    return runs;
}

// Given the room, NVIDIA's compiler takes so many registers that too few threads have loads in flight.
HF_KERNEL_FITTING(apply_steps, THREADS, fused::has_glu ? 2 : 4, const T* source, T* target, Shape shape EPILOGUE_PARAMETERS) {
    const Epilogue list = GIVEN_EPILOGUE;
    HF_NO_UNROLL for (Index thread = Index(blockIdx.x) * THREADS + threadIdx.x; thread < shape.threads; thread += gridDim.x * THREADS) {
        const Axes place = shape.first_place(thread), &lengths = shape.source.lengths;
        Axes from = place;
        HF_UNROLL for (int axis = 2; axis < 5 * PADDED; ++axis) from.at[axis] -= shape.before[axis - 2];
        const auto is_padding = [&](int axis, Index more) { return PADDED && Count(from.at[axis]) + more >= Count(lengths.at[axis]); };
        const bool has_row = !is_padding(2, 0) && !is_padding(3, 0);
        Runs runs{};
        if (has_row) runs = fused::combined(from, lengths, [&](const Axes& at) { return stepped_runs(source, shape, list, at); });
        T* to = target + shape.target.offset_of(place);
        HF_UNROLL for (int i = 0; i < TOGETHER; ++i) {
            hf::Vec<float, WIDTH> run;
            HF_UNROLL for (int e = 0; e < WIDTH; ++e) run[e] = is_padding(4, i * shape.gap) ? 0 : runs[i * WIDTH + e];
            if (i == 0 || i * shape.gap < shape.target.lengths.at[4] - place.at[4])
                hf::store(to + Count(i * shape.gap) * shape.target.strides.at[4], hf::convert<T>(run));
        }
    }
}
