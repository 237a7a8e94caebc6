// The 16 x 16 x 16 matrix instruction of each AMD family.
namespace hf::matrix {

template <class Half>
HF_DEVICE void instruction(float* sums, const Registers& a, const Registers& b) {
    using Sums = float __attribute__((ext_vector_type(results)));
    using Floats = _Float16 __attribute__((ext_vector_type(held)));
    using Shorts = short __attribute__((ext_vector_type(held)));
    const auto x = bit_cast<Either<same<Half, f16>, Floats, Shorts>>(a);
    const auto y = bit_cast<Either<same<Half, f16>, Floats, Shorts>>(b);
    Sums tile;
    HF_UNROLL for (int r = 0; r < results; ++r) tile[r] = sums[r];
#if HF_MATRIX_MFMA
    if constexpr (same<Half, f16>) tile = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, tile, 0, 0, 0);
#ifdef __gfx908__
    else tile = __builtin_amdgcn_mfma_f32_16x16x8bf16(x.hi, y.hi, __builtin_amdgcn_mfma_f32_16x16x8bf16(x.lo, y.lo, tile, 0, 0, 0), 0, 0, 0);
#else
    else tile = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, tile, 0, 0, 0);
#endif
#elif HF_MATRIX_WMMA_GFX11
    if constexpr (same<Half, f16>) tile = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, tile);
    else tile = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, tile);
#elif HF_MATRIX_WMMA_GFX12
    if constexpr (same<Half, f16>) tile = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, tile);
    else tile = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, tile);
#endif
    HF_UNROLL for (int r = 0; r < results; ++r) sums[r] = tile[r];
}

}  // namespace hf::matrix
