// Two fp32 multiply-adds, which are one instruction with HF_HAS_PACKED_FP32.
//
// Each pair of operands then needs two neighbouring registers, so callers should pair the same values every time.
namespace hf {

#if HF_HAS_PACKED_FP32
constexpr bool has_packed_fp32 = true;
#else
constexpr bool has_packed_fp32 = false;
#endif

// The operands of sum += left * right.
struct MultiplyAdd { float &sum, left, right; };

HF_DEVICE void multiply_add(MultiplyAdd only) { only.sum += only.left * only.right; }

HF_DEVICE void multiply_add(MultiplyAdd first, MultiplyAdd second) {
#if HF_AMD && HF_HAS_PACKED_FP32
    using Two = float __attribute__((ext_vector_type(2)));
    const Two sums = Two{first.left, second.left} * Two{first.right, second.right} + Two{first.sum, second.sum};
    first.sum = sums[0];
    second.sum = sums[1];
#else
    multiply_add(first);
    multiply_add(second);
#endif
}

// Adds the products of two pairs of fp16 values, which is one instruction with HF_HAS_DOT_FP16.
HF_DEVICE float add_dot(float sum, u32 left, u32 right) {
#if HF_AMD && HF_HAS_DOT_FP16
    using Two = _Float16 __attribute__((ext_vector_type(2)));
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(Two, left), __builtin_bit_cast(Two, right), sum, false);
#else
    const Vec<float, 2> a = widen_pair<f16>(left), b = widen_pair<f16>(right);
    return sum + a[0] * b[0] + a[1] * b[1];
#endif
}

}  // namespace hf
