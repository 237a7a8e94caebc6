// A list of steps as a launch of its own, from one tensor to another or in place. The shape is an argument.
// A thread takes WIDTH elements that are contiguous in both, along the channels or else along the width.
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

    HF_DEVICE Axes place_of(Count run) const {
        constexpr int orders[2][5] = {{4, 3, 2, 1, 0}, {1, 4, 3, 2, 0}};
        Axes place;
        HF_UNROLL for (int i = 0; i < 4; ++i) {
            const int axis = orders[ALONG_CHANNELS][i], width = i ? 1 : WIDTH;
            const Count length = Count(lengths.at[axis]) / width, rest = length > 1 ? run / length : run;
            place.at[axis] = (run - rest * length) * width, run = rest;
        }
        place.at[0] = run;
        return place;
    }
};

// With PADDED, the source starts so far into the target on each axis of the image.
struct Shape { Form source, target; Index before[3], runs; };

HF_KERNEL(apply_steps, THREADS, const T* source, T* target, Shape shape EPILOGUE_PARAMETERS) {
    const Epilogue list = GIVEN_EPILOGUE;
    for (Index run = Index(blockIdx.x) * THREADS + threadIdx.x; run < shape.runs; run += gridDim.x * THREADS) {
        Axes place = shape.target.place_of(run);
        const Index offset = shape.target.offset_of(place);
        bool inside = true;
        HF_UNROLL for (int axis = 2; axis < 5 * PADDED; ++axis) {
            place.at[axis] -= shape.before[axis - 2];
            inside &= Count(place.at[axis]) < Count(shape.source.lengths.at[axis]);
        }
        hf::Vec<float, WIDTH> values{};
        if (inside) values = fused::combined(place, shape.source.lengths, [&](const Axes& from) {
            const Index gate = from.at[0] * shape.source.lengths.at[1] + from.at[1];
            const auto others = Epilogue::has_gate ? list.gates_at<WIDTH, run_channels>(gate) : list.residual_at<WIDTH>(offset);
            const auto given = hf::convert<float>(hf::load<WIDTH>(source + shape.source.offset_of(from)));
            return list.apply(given, list.terms<run_channels>(int(from.at[1])), others);
        });
        hf::store(target + offset, hf::convert<T>(values));
    }
}
