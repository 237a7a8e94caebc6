// 1 / sqrt(value), to within two roundings, where a root and a division would each be a routine.
namespace hf {

HF_DEVICE float inverse_root(float value) {
#if HF_NVIDIA
    return rsqrtf(value);
#elif HF_AMD
    const bool tiny = value < 0x1p-100f;  // the instruction reads a subnormal as zero
    return __builtin_amdgcn_rsqf(tiny ? value * 0x1p48f : value) * (tiny ? 0x1p24f : 1);
#else
    return 1 / sqrtf(value);
#endif
}

}  // namespace hf
