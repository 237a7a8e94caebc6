// Two fp32 multiply-adds, which are one instruction with HF_HAS_PACKED_FP32.
//
// Each pair of operands then needs two neighbouring registers, so callers should pair the same values every time.
namespace hf {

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

}  // namespace hf
