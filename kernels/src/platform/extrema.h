// A maximum that a NaN wins. NVIDIA has one instruction for it.
namespace hf {

HF_DEVICE float max_or_nan(float left, float right) {
#if HF_NVIDIA && __CUDA_ARCH__ >= 800
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(left), "f"(right));
    return larger;
#else
    return right > left || right != right ? right : left;
#endif
}

}  // namespace hf
