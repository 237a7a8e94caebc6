// The platform header on AMD GPUs. common.h lists what it provides.
#define HF_DEVICE __device__ inline __attribute__((always_inline))
#define HF_MEMCPY __builtin_memcpy
#define HF_UNROLL _Pragma("unroll")
#define HF_NO_UNROLL _Pragma("unroll 1")
// AMD's second launch bound counts waves per SIMD, and forcing it makes the compiler spill, so it is left out.
#define HF_KERNEL_FITTING(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads) name(__VA_ARGS__)
// shuffle_xor is much faster with a mask that is known at compile time.
#define HF_PREFERS_CONSTANT_MASKS 1
#include "types.h"
#ifdef __gfx950__
#define HF_ROUND_TO_BF16(value) __bf16(value)
#endif
#include "portable.h"

extern __shared__ hf::Vec<hf::u32, 4> hf_dynamic_lds[];

namespace hf {

HF_DEVICE float widen(f16 value) { return float(bit_cast<_Float16>(value)); }
HF_DEVICE f16 to_f16(float value) { return bit_cast<f16>(_Float16(value)); }
HF_DEVICE void* lds_base() { return hf_dynamic_lds; }
HF_DEVICE u32 shuffle_word(u32 word, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, word); }
HF_DEVICE u32 multiply_high(u32 left, u32 right) { return __umulhi(left, right); }

// Another lane's word among 16 neighbours, by DPP: within the vector unit, and with no trip through LDS.
template <int Pattern>
HF_DEVICE u32 neighbour_word(u32 word) { return __builtin_amdgcn_update_dpp(0u, word, Pattern, 0xf, 0xf, true); }

HF_DEVICE u32 shuffle_xor_word(u32 word, int mask) {
    constexpr int swap_ones = 0xb1, swap_twos = 0x4e, reverse_fours = 0x1b, reverse_eights = 0x141, rotate_by_eight = 0x128;
    if (__builtin_constant_p(mask)) {
        if (mask == 1) return neighbour_word<swap_ones>(word);
        if (mask == 2) return neighbour_word<swap_twos>(word);
        if (mask == 4) return neighbour_word<reverse_eights>(neighbour_word<reverse_fours>(word));
        if (mask == 8) return neighbour_word<rotate_by_eight>(word);
    }
    return __shfl_xor(word, mask);
}

using Quad = u32 __attribute__((ext_vector_type(4)));
using Pair = u32 __attribute__((ext_vector_type(2)));

template <class Word> HF_DEVICE Word read_word(const Word* from) { return *from; }
template <class Word> HF_DEVICE void write_word(Word* to, Word word) { *to = word; }
template <class Word> HF_DEVICE Word read_word_once(const Word* from) { return __builtin_nontemporal_load(from); }
template <class Word> HF_DEVICE void write_word_once(Word* to, Word word) { __builtin_nontemporal_store(word, to); }

}  // namespace hf
#include "common.h"
