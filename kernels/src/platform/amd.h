// The platform header on AMD GPUs. common.h lists what it provides.
#define HF_DEVICE __device__ inline __attribute__((always_inline))
#define HF_MEMCPY __builtin_memcpy
#define HF_UNROLL _Pragma("unroll")
#define HF_NO_UNROLL _Pragma("unroll 1")
// AMD's second launch bound counts waves per SIMD, and forcing it makes the compiler spill, so it is left out.
#define HF_KERNEL_FITTING(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads) name(__VA_ARGS__)
#include "types.h"
#include "portable.h"

extern __shared__ hf::Vec<hf::u32, 4> hf_dynamic_lds[];

namespace hf {

HF_DEVICE float widen(f16 value) { return float(bit_cast<_Float16>(value)); }
HF_DEVICE f16 to_f16(float value) { return bit_cast<f16>(_Float16(value)); }
HF_DEVICE void* lds_base() { return hf_dynamic_lds; }
HF_DEVICE u32 shuffle_word(u32 word, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, word); }
HF_DEVICE u32 shuffle_xor_word(u32 word, int mask) { return __shfl_xor(word, mask); }
HF_DEVICE u32 multiply_high(u32 left, u32 right) { return __umulhi(left, right); }

using Quad = u32 __attribute__((ext_vector_type(4)));
using Pair = u32 __attribute__((ext_vector_type(2)));

template <class Word> HF_DEVICE Word read_word(const Word* from) { return *from; }
template <class Word> HF_DEVICE void write_word(Word* to, Word word) { *to = word; }
template <class Word> HF_DEVICE Word read_word_once(const Word* from) { return __builtin_nontemporal_load(from); }
template <class Word> HF_DEVICE void write_word_once(Word* to, Word word) { __builtin_nontemporal_store(word, to); }

}  // namespace hf
#include "common.h"
