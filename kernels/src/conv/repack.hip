// Copies a filter of any layout to [group][outer][z][y][x][padded channels], where implicit GEMM reads it in runs.
// A block takes 16 x 16 of outer and channel, so that whichever of them is contiguous is read in whole sectors.

struct Lengths { int outer, channels, padded, depth, height, width; };
struct Strides { hf::i64 group, outer, channel, depth, height, width; };

HF_KERNEL(repack, 256, const T* __restrict__ filter, T* __restrict__ packed, Lengths n, Strides stride) {
    const unsigned across = hf::ceil_div(n.padded, 16), down = hf::ceil_div(n.outer, 16);
    const int channel = blockIdx.x % across * 16 + threadIdx.x % 16;
    const int outer = blockIdx.x / across % down * 16 + threadIdx.x / 16, group = blockIdx.x / across / down;
    if (channel >= n.padded || outer >= n.outer) return;

    const int taps = n.depth * n.height * n.width;
    const T* from = filter + group * stride.group + outer * stride.outer + channel * stride.channel;
    T* to = packed + (hf::i64(group) * n.outer + outer) * taps * n.padded + channel;
    constexpr int together = 9;  // loads in flight
    int z = 0, y = 0, x = 0;
    for (int tap = 0; tap < taps; tap += together) {
        T values[together];
        HF_UNROLL for (int i = 0; i < together; ++i) {
            const T* at = from + z * stride.depth + y * stride.height + x * stride.width;
            values[i] = hf::load_if<1>(channel < n.channels && tap + i < taps, at)[0];
            if (++x == n.width) x = 0, ++y;
            if (y == n.height) y = 0, ++z;
        }
        HF_UNROLL for (int i = 0; i < together; ++i)
            if (tap + i < taps) to[hf::i64(tap + i) * n.padded] = values[i];
    }
}
