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

}  // namespace hf
