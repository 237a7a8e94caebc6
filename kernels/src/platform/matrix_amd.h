// The product of two fragments in each AMD family's matrix instructions.
//
// A fragment of MFMA takes one, two or four instructions. Each gets the same part of both operands' registers, so it
// does not matter which depths those are.
namespace hf::matrix {

template <class Number, int Count> using Native = Number __attribute__((ext_vector_type(Count)));

// Calls `multiply(part of a, part of b)` for each part of `Count` numbers.
template <class Number, int Count, class Multiply>
HF_DEVICE void for_each_part(const Registers& a, const Registers& b, Multiply multiply) {
    constexpr int words = sizeof(Number) * Count / 4;
    using Part = Either<Count == 1, Number, Native<Number, Count>>;
    HF_UNROLL for (int first = 0; first < held_words; first += words) {
        Native<u32, words> x, y;
        HF_UNROLL for (int i = 0; i < words; ++i) x[i] = a[first + i], y[i] = b[first + i];
        multiply(__builtin_bit_cast(Part, x), __builtin_bit_cast(Part, y));
    }
}

// gfx950's transposing read. In each 16 lanes, lanes 4r to 4r + 3 name row r of a 4 x 16 block of 16-bit elements, four
// at a time, and lane c gets its column c.
template <class Elem>
HF_DEVICE Vec<u32, 2> load_transposed(const Elem* four) {
#ifdef __gfx950__
    return bit_cast<Vec<u32, 2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Native<short, 4>*)four));
#else
    static_assert(sizeof(Elem) == 0, "this target has no transposing read");
#endif
}

#define HF_MFMA(Number, count, name) \
    for_each_part<Number, count>(a, b, [&](auto x, auto y) { tile = __builtin_amdgcn_mfma_f32_##name(x, y, tile, 0, 0, 0); })
#define HF_WMMA(Number, name) \
    for_each_part<Number, 2 * held_words>(a, b, [&](auto x, auto y) { tile = __builtin_amdgcn_wmma_f32_##name(x, y, tile); })

template <class Kind>
HF_DEVICE void instruction(float* sums, const Registers& a, const Registers& b) {
    Native<float, results> tile;
    HF_MEMCPY(&tile, sums, sizeof tile);
#if HF_MATRIX_MFMA
    if constexpr (same<Kind, float>) HF_MFMA(float, 1, 16x16x4f32);
#if HF_HAS_MATRIX_TF32
    if constexpr (same<Kind, tf32>) HF_MFMA(float, 2, 16x16x8_xf32);
#endif
#if defined(__gfx950__)
    if constexpr (same<Kind, f16>) HF_MFMA(_Float16, 8, 16x16x32_f16);
    if constexpr (same<Kind, bf16>) HF_MFMA(__bf16, 8, 16x16x32_bf16);
#elif defined(__gfx908__)
    if constexpr (same<Kind, f16>) HF_MFMA(_Float16, 4, 16x16x16f16);
    if constexpr (same<Kind, bf16>) HF_MFMA(short, 2, 16x16x8bf16);
#else
    if constexpr (same<Kind, f16>) HF_MFMA(_Float16, 4, 16x16x16f16);
    if constexpr (same<Kind, bf16>) HF_MFMA(short, 4, 16x16x16bf16_1k);
#endif
#elif HF_MATRIX_WMMA_GFX11
    if constexpr (same<Kind, f16>) HF_WMMA(_Float16, 16x16x16_f16_w32);
    else HF_WMMA(short, 16x16x16_bf16_w32);
#elif HF_MATRIX_WMMA_GFX12
    if constexpr (same<Kind, f16>) HF_WMMA(_Float16, 16x16x16_f16_w32_gfx12);
    else HF_WMMA(short, 16x16x16_bf16_w32_gfx12);
#endif
    HF_UNROLL for (int r = 0; r < results; ++r) sums[r] = tile[r];
}

}  // namespace hf::matrix
