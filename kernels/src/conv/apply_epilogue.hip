// The epilogue as a launch of its own, in place, for a solver that has none. The shape is an argument.
// A thread takes WIDTH elements that are contiguous in y, along the channels or along another axis.
#include "epilogue.h"

// The axes from the fastest to the slowest. The first counts runs of WIDTH.
struct Shape { INDEX lengths[5], strides[5], channel_steps[5], runs; };

HF_KERNEL(apply_epilogue, THREADS, T* __restrict__ y, Shape shape EPILOGUE_PARAMETERS) {
    for (INDEX run = INDEX(blockIdx.x) * THREADS + threadIdx.x; run < shape.runs; run += gridDim.x * THREADS) {
        INDEX rest = run, offset = 0, channel = 0;
        HF_UNROLL for (int axis = 0; axis < 5; ++axis) {
            if (shape.lengths[axis] == 1) continue;
            const INDEX at = rest % shape.lengths[axis];
            rest /= shape.lengths[axis];
            offset += at * shape.strides[axis];
            channel += at * shape.channel_steps[axis];
        }
        GIVEN_EPILOGUE.store<ALONG_CHANNELS ? WIDTH : 1>(y, offset, int(channel), hf::convert<float>(hf::load<WIDTH>(y + offset)));
    }
}
