// Copies a filter or an image of any layout to packed rows of channels, which implicit GEMM reads in runs.
//
// A row's number has five digits, of which the fastest moves least in the source. Sixteen neighbouring lanes read
// neighbouring rows, and each thread writes one run of WIDTH channels. A block takes RUNS runs of each of its rows.
#include "platform/async_copy.h"

struct Lengths { int rows, channels, padded; hf::Divisor radix[5]; };
struct Strides { hf::i64 channel, source[5], packed[5]; };

HF_KERNEL(repack, 256, const T* __restrict__ source, T* __restrict__ packed, Lengths n, Strides stride) {
    const unsigned across = hf::ceil_div(n.padded, RUNS * WIDTH);
    const int channel = (blockIdx.x % across * RUNS + threadIdx.x / 16 % RUNS) * WIDTH;
    int row = (blockIdx.x / across * (16 / RUNS) + threadIdx.x / 16 / RUNS) * 16 + threadIdx.x % 16;
    if (channel >= n.padded || row >= n.rows) return;

    HF_UNROLL for (int i = 0; i < 5; ++i) {
        const int rest = n.radix[i].divide(row), digit = row - rest * n.radix[i];
        source += digit * stride.source[i], packed += digit * stride.packed[i], row = rest;
    }
    hf::Gather<T, WIDTH> run;
    HF_UNROLL for (int e = 0; e < WIDTH; ++e) run.start(e, source, (channel + e) * stride.channel, channel + e < n.channels);
    run.finish(packed + channel);
}
