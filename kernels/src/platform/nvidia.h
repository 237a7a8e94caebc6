// The platform header on NVIDIA GPUs. common.h lists what it provides.
#define HF_DEVICE __device__ __forceinline__
#define HF_MEMCPY memcpy
#define HF_UNROLL _Pragma("unroll")
#define HF_NO_UNROLL _Pragma("unroll 1")
#define HF_KERNEL_FITTING(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(__VA_ARGS__)
#include "types.h"

extern __shared__ __align__(1024) hf::u8 hf_dynamic_lds[];

#if __CUDA_ARCH__ < 800
#include "portable.h"
#endif

namespace hf {

HF_DEVICE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

HF_DEVICE f16 to_f16(float value) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
}

#if __CUDA_ARCH__ >= 800
HF_DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

HF_DEVICE bf16 to_bf16(float value) {
    bf16 half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
}

template <class Half>
HF_DEVICE u32 narrow_pair(float low, float high) {
    u32 pair;
    if constexpr (same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class Half>
HF_DEVICE Vec<float, 2> widen_pair(u32 pair) {
    Vec<float, 2> wide = {{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}};
    if constexpr (same<Half, f16>)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(wide[0]), "=f"(wide[1]) : "r"(pair));
    return wide;
}
#endif

HF_DEVICE void* lds_base() { return hf_dynamic_lds; }
HF_DEVICE u32 shuffle_word(u32 word, int lane) { return __shfl_sync(~0u, word, lane); }
HF_DEVICE u32 shuffle_xor_word(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
HF_DEVICE u32 multiply_high(u32 left, u32 right) { return __umulhi(left, right); }

using Quad = uint4;
using Pair = uint2;

template <class Word> HF_DEVICE Word read_word(const Word* from) { return *from; }
template <class Word> HF_DEVICE void write_word(Word* to, Word word) { *to = word; }
template <class Word> HF_DEVICE Word read_word_once(const Word* from) { return __ldcs(from); }
template <class Word> HF_DEVICE void write_word_once(Word* to, Word word) { __stcs(to, word); }

}  // namespace hf
#include "common.h"
