// The matrix instructions on the cpu. Which lane holds which element is written out here a second time, from the
// instruction sets' own tables, so that a slip in matrix.h gives a wrong result here as it would on the GPU.
namespace hf::matrix {

struct Cell { int row, column; };

// D[row][column] += A[row][k] * B[k][column]. Each function places a lane's element i, of which a word has `packed`.
#if HF_MATRIX_MMA
inline Cell cell_of_a(int lane, int i, int packed) {
    return {lane / 4 + i / packed % 2 * 8, (lane % 4 + i / packed / 2 * 4) * packed + i % packed};
}
inline Cell cell_of_b(int lane, int i, int packed) {
    return {(lane % 4 + i / packed % 2 * 4) * packed + i % packed, lane / 4 + i / packed / 2 * 8};
}
inline Cell cell_of_d(int lane, int i) { return cell_of_a(lane, i, 2); }
#elif HF_MATRIX_WMMA_GFX11
inline Cell cell_of_a(int lane, int i, int) { return {lane % 16, i}; }
inline Cell cell_of_b(int lane, int i, int) { return {i, lane % 16}; }
inline Cell cell_of_d(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
#else
inline Cell cell_of_a(int lane, int i, int packed) { return {lane % 16, 4 * packed * (lane / 16) + i}; }
inline Cell cell_of_b(int lane, int i, int packed) { return {4 * packed * (lane / 16) + i, lane % 16}; }
inline Cell cell_of_d(int lane, int i) { return {results * (lane / 16) + i, lane % 16}; }
#endif

#if HF_HAS_FLUSHING_FP16
inline float factor(f16 value) { return value.bits & 0x7c00 ? widen(value) : 0; }
#else
inline float factor(f16 value) { return widen(value); }
#endif
inline float factor(bf16 value) { return widen(value); }
inline float factor(float value) { return value; }
inline float factor(tf32 value) { return bit_cast<float>(value.bits & ~0x1fffu); }

template <class Kind>
inline void instruction(float* sums, const Registers& a, const Registers& b) {
    struct Post { float* sums; const Kind *a, *b; };
    Post mine{sums, reinterpret_cast<const Kind*>(&a), reinterpret_cast<const Kind*>(&b)};
    fibers::wave_collective(&mine, [](void** lanes) {
        using Floats = float __attribute__((vector_size(16)));
        constexpr int packed = 4 / sizeof(Kind), depth = depth_bytes / sizeof(Kind);
        Post** posts = reinterpret_cast<Post**>(lanes);
        float left[16][depth];
        Floats right[depth][4], product[16][4] = {};
        for (int lane = 0; lane < HF_WAVE; ++lane) {
            if (!posts[lane]) fibers::fail("a lane is missing from a matrix instruction");
            for (int i = 0; i < held_words * packed; ++i) {
                const Cell in_a = cell_of_a(lane, i, packed), in_b = cell_of_b(lane, i, packed);
                left[in_a.row][in_a.column] = factor(posts[lane]->a[i]);
                right[in_b.row][in_b.column / 4][in_b.column % 4] = factor(posts[lane]->b[i]);
            }
        }
        for (int row = 0; row < 16; ++row)
            for (int k = 0; k < depth; ++k)
                for (int part = 0; part < 4; ++part) product[row][part] += left[row][k] * right[k][part];
        for (int lane = 0; lane < HF_WAVE; ++lane)
            for (int i = 0; i < results; ++i) {
                const Cell in_d = cell_of_d(lane, i);
                posts[lane]->sums[i] += product[in_d.row][in_d.column / 4][in_d.column % 4];
            }
    });
}

#if HF_MATRIX_MMA
// ldmatrix and stmatrix: lanes 8q to 8q + 7 name the rows of quarter q, and every lane holds two elements of each quarter.
template <bool Stores, bool Transposed, int Quarters>
inline void exchange_quarters(const void* row, u16* held) {
    struct Post { u16 *row, *held; } mine{static_cast<u16*>(const_cast<void*>(row)), held};
    check_aligned(row, 16);
    fibers::wave_collective(&mine, [](void** lanes) {
        Post** posts = reinterpret_cast<Post**>(lanes);
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0; i < 2 * Quarters; ++i) {
                const int across = lane / 4, along = lane % 4 * 2 + i % 2;
                u16& in_lds = posts[i / 2 * 8 + (Transposed ? along : across)]->row[Transposed ? across : along];
                if (Stores) in_lds = posts[lane]->held[i];
                else posts[lane]->held[i] = in_lds;
            }
    });
}

template <bool Transposed>
inline Registers load_quarters(const void* row) {
    Vec<u16, 8> held;
    exchange_quarters<false, Transposed, 4>(row, &held[0]);
    return bit_cast<Registers>(held);
}

constexpr bool has_quarter_store = true;

template <bool Transposed>
inline void store_quarters(void* row, const Registers& words) {
    auto held = bit_cast<Vec<u16, 8>>(words);
    exchange_quarters<true, Transposed, 4>(row, &held[0]);
}
#else
// ds_read_b64_tr_b16: every lane names four elements, and gets one each from four lanes among its 16.
inline Vec<u32, 2> load_transposed(const void* four) {
    struct Post { const u16* four; Vec<u16, 4> held; } mine{static_cast<const u16*>(four)};
    check_aligned(four, 8);
    fibers::wave_collective(&mine, [](void** lanes) {
        Post** posts = reinterpret_cast<Post**>(lanes);
        for (int lane = 0; lane < HF_WAVE; ++lane)
            for (int i = 0; i < 4; ++i) posts[lane]->held[i] = posts[lane / 16 * 16 + 4 * i + lane % 16 / 4]->four[lane % 4];
    });
    return bit_cast<Vec<u32, 2>>(mine.held);
}
#endif

}  // namespace hf::matrix
