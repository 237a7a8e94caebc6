// 2 to the power of a value, to within a rounding or two. On a GPU it is one instruction, and a tiny result is 0.
namespace hf {

HF_DEVICE float power_of_two(float value) {
#if HF_NVIDIA
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#elif HF_AMD
    return __builtin_amdgcn_exp2f(value);
#else
    return __builtin_exp2f(value);
#endif
}

// The hyperbolic tangent. Only Hopper's is quick: one instruction, which was within 2^-16 for every float.
#if HF_NVIDIA && __CUDA_ARCH__ == 900
constexpr bool has_quick_tanh = true;

HF_DEVICE float quick_tanh(float value) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(value));
    return value;
}
#else
constexpr bool has_quick_tanh = false;
HF_DEVICE float quick_tanh(float value) { return 1 - 2 / (1 + power_of_two(2.88539008f * value)); }
#endif

}  // namespace hf
