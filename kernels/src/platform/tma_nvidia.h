// tma.h on Hopper: the tensor memory accelerator, mbarrier, wgmma and stmatrix.
#define HF_TENSOR_MAP const __grid_constant__ hf::tma::TensorMap

namespace hf::tma {

struct alignas(64) TensorMap { u64 opaque[16]; };

struct Barrier {
    u64 state;

    HF_DEVICE void start(int count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(lds_address(this)), "r"(count)); }
    HF_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(lds_address(this)) : "memory"); }

    HF_DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(lds_address(this)), "r"(bytes) : "memory");
    }

    HF_DEVICE void wait(unsigned parity) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                     :: "r"(lds_address(this)), "r"(parity) : "memory");
    }
};

HF_DEVICE void publish_lds() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
HF_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

#define HF_BOX "l"(&map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4])

HF_DEVICE void load_box(void* to, const TensorMap& map, const Corner& corner, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], [%0, {%1, %2, %3, %4, %5}], [%7];"
                 :: HF_BOX, "r"(lds_address(to)), "r"(lds_address(&barrier)) : "memory");
}

HF_DEVICE void prefetch_box(const TensorMap& map, const Corner& corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" :: HF_BOX : "memory");
}

HF_DEVICE void store_box(const void* from, const TensorMap& map, const Corner& corner) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
                 "cp.async.bulk.commit_group;" :: HF_BOX, "r"(lds_address(from)) : "memory");
}

template <int Pending>
HF_DEVICE void wait_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory"); }

HF_DEVICE void sync_group(int group) { asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory"); }
HF_DEVICE void sync_both_groups() { asm volatile("bar.sync 3, 256;" ::: "memory"); }

#define HF_IN_PAIRS(name, instruction)                                                               \
    template <class Half>                                                                            \
    HF_DEVICE Vec<Half, 8> name(const Vec<Half, 8>& left, const Vec<Half, 8>& right) {               \
        auto pairs = bit_cast<Vec<u32, 4>>(left), others = bit_cast<Vec<u32, 4>>(right);             \
        HF_UNROLL for (int i = 0; i < 4; ++i) {                                                      \
            if constexpr (same<Half, f16>) asm(instruction ".f16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(others[i])); \
            else asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(others[i]));           \
        }                                                                                            \
        return bit_cast<Vec<Half, 8>>(pairs);                                                        \
    }
HF_IN_PAIRS(times, "mul.rn")
HF_IN_PAIRS(larger, "max.NaN")

// The loading group gives its registers to the two that multiply.
HF_DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
HF_DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// The instruction names each sum's register. HF_COLUMNS_N lists, by operand number, those after the first four.
#define HF_COLUMNS_8(X)
#define HF_COLUMNS_16(X) HF_COLUMNS_8(X) X(6, 7, 8, 9)
#define HF_COLUMNS_24(X) HF_COLUMNS_16(X) X(10, 11, 12, 13)
#define HF_COLUMNS_32(X) HF_COLUMNS_24(X) X(14, 15, 16, 17)
#define HF_COLUMNS_40(X) HF_COLUMNS_32(X) X(18, 19, 20, 21)
#define HF_COLUMNS_48(X) HF_COLUMNS_40(X) X(22, 23, 24, 25)
#define HF_COLUMNS_56(X) HF_COLUMNS_48(X) X(26, 27, 28, 29)
#define HF_COLUMNS_64(X) HF_COLUMNS_56(X) X(30, 31, 32, 33)
#define HF_COLUMNS_72(X) HF_COLUMNS_64(X) X(34, 35, 36, 37)
#define HF_COLUMNS_80(X) HF_COLUMNS_72(X) X(38, 39, 40, 41)
#define HF_COLUMNS_88(X) HF_COLUMNS_80(X) X(42, 43, 44, 45)
#define HF_COLUMNS_96(X) HF_COLUMNS_88(X) X(46, 47, 48, 49)
#define HF_COLUMNS_104(X) HF_COLUMNS_96(X) X(50, 51, 52, 53)
#define HF_COLUMNS_112(X) HF_COLUMNS_104(X) X(54, 55, 56, 57)
#define HF_COLUMNS_120(X) HF_COLUMNS_112(X) X(58, 59, 60, 61)
#define HF_COLUMNS_128(X) HF_COLUMNS_120(X) X(62, 63, 64, 65)
#define HF_COLUMNS_136(X) HF_COLUMNS_128(X) X(66, 67, 68, 69)
#define HF_COLUMNS_144(X) HF_COLUMNS_136(X) X(70, 71, 72, 73)
#define HF_COLUMNS_152(X) HF_COLUMNS_144(X) X(74, 75, 76, 77)
#define HF_COLUMNS_160(X) HF_COLUMNS_152(X) X(78, 79, 80, 81)
#define HF_COLUMNS_168(X) HF_COLUMNS_160(X) X(82, 83, 84, 85)
#define HF_COLUMNS_176(X) HF_COLUMNS_168(X) X(86, 87, 88, 89)
#define HF_COLUMNS_184(X) HF_COLUMNS_176(X) X(90, 91, 92, 93)
#define HF_COLUMNS_192(X) HF_COLUMNS_184(X) X(94, 95, 96, 97)
#define HF_COLUMNS_200(X) HF_COLUMNS_192(X) X(98, 99, 100, 101)
#define HF_COLUMNS_208(X) HF_COLUMNS_200(X) X(102, 103, 104, 105)
#define HF_COLUMNS_216(X) HF_COLUMNS_208(X) X(106, 107, 108, 109)
#define HF_COLUMNS_224(X) HF_COLUMNS_216(X) X(110, 111, 112, 113)
#define HF_COLUMNS_232(X) HF_COLUMNS_224(X) X(114, 115, 116, 117)
#define HF_COLUMNS_240(X) HF_COLUMNS_232(X) X(118, 119, 120, 121)
#define HF_COLUMNS_248(X) HF_COLUMNS_240(X) X(122, 123, 124, 125)
#define HF_COLUMNS_256(X) HF_COLUMNS_248(X) X(126, 127, 128, 129)
#define HF_FOUR_NAMES(a, b, c, d) ", %" #a ", %" #b ", %" #c ", %" #d
#define HF_FOUR_SUMS(a, b, c, d) , "+f"(sums[a - 2]), "+f"(sums[b - 2]), "+f"(sums[c - 2]), "+f"(sums[d - 2])
#define HF_PRODUCT_OF(type, columns, first_major, second_major)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {%2, %3, %4, %5"              \
                 HF_COLUMNS_##columns(HF_FOUR_NAMES) "}, %0, %1, 1, 1, 1, " #first_major ", " #second_major ";"        \
                 : "+l"(a), "+l"(b) HF_FOUR_SUMS(2, 3, 4, 5) HF_COLUMNS_##columns(HF_FOUR_SUMS))
#define HF_PRODUCT(...) HF_PRODUCT_OF(__VA_ARGS__)

// The hardware permutes by address, so an operand may start on any row.
HF_DEVICE u64 describe_rows(const void* start, u32 panel_bytes) {
    return u64(1) << 62 | u64(8 * row_bytes / 16) << 32 | u32(lds_address(start) % 0x40000 / 16 + (panel_bytes / 16 << 16));
}

template <class Half>
HF_DEVICE void multiply_rows(float* sums, const void* first, const void* second, u32 panel_bytes = 16) {
    u64 a = describe_rows(first, panel_bytes), b = describe_rows(second, panel_bytes);
    if constexpr (same<Half, f16>) HF_PRODUCT("f16", PRODUCT_COLUMNS, FIRST_MN_MAJOR, SECOND_MN_MAJOR);
    else HF_PRODUCT("bf16", PRODUCT_COLUMNS, FIRST_MN_MAJOR, SECOND_MN_MAJOR);
}

template <class Half>
HF_DEVICE void store_columns(void* row, const Vec<Half, 4>& four) {
    const auto pairs = bit_cast<Vec<u32, 2>>(four);
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" :: "r"(lds_address(row)), "r"(pairs[0]), "r"(pairs[1]));
}

template <class Half>
HF_DEVICE Vec<Half, 4> load_columns(const void* row) {
    Vec<u32, 2> pairs;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(lds_address(row)));
    return bit_cast<Vec<Half, 4>>(pairs);
}

}  // namespace hf::tma
