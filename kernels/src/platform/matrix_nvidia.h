// NVIDIA's fragment load, and the product of two fragments as two of its instructions, each for 8 of N.
#if HF_MATRIX_MMA
namespace hf::matrix {

#define HF_LDMATRIX(transpose)                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(got[0]), "=r"(got[1]), "=r"(got[2]), "=r"(got[3]) : "r"(lds_address(row)) : "memory")

template <bool Transposed>
HF_DEVICE Registers load_quarters(const void* row) {
    Registers got;
    if constexpr (Transposed) HF_LDMATRIX(".trans");
    else HF_LDMATRIX("");
    return got;
}

#define HF_STMATRIX(transpose)                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 [%4], {%0, %1, %2, %3};"      \
                 :: "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(lds_address(row)) : "memory")

constexpr bool has_quarter_store = __CUDA_ARCH__ >= 900;

template <bool Transposed>
HF_DEVICE void store_quarters(void* row, const Registers& words) {
    if constexpr (Transposed) HF_STMATRIX(".trans");
    else HF_STMATRIX("");
}

#define HF_MMA(depth, type)                                                                                 \
    asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type ".f32 "                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
        : "+f"(sums[4 * half]), "+f"(sums[4 * half + 1]), "+f"(sums[4 * half + 2]), "+f"(sums[4 * half + 3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))

template <class Kind>
HF_DEVICE void instruction(float* sums, const Registers& a, const Registers& b) {
    HF_UNROLL for (int half = 0; half < 2; ++half) {
        if constexpr (same<Kind, f16>) HF_MMA("16", "f16");
        else if constexpr (same<Kind, bf16>) HF_MMA("16", "bf16");
        else HF_MMA("8", "tf32");
    }
}

}  // namespace hf::matrix
#else
namespace hf::matrix {
template <class Kind> HF_DEVICE void instruction(float*, const Registers&, const Registers&) {}
template <class Elem> HF_DEVICE Vec<u32, 2> load_transposed(const Elem*);
}
#endif
