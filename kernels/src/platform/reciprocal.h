// 1 / value for a normal number, to within a rounding or two. It is one instruction where a division is a routine.
namespace hf {

HF_DEVICE float reciprocal(float value) {
#if HF_NVIDIA
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#elif HF_AMD
    return __builtin_amdgcn_rcpf(value);
#else
    return 1 / value;
#endif
}

HF_DEVICE double reciprocal(double value) { return 1 / value; }

}  // namespace hf
