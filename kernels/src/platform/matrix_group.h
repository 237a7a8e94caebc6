// Four waves that share their second operand can multiply as one group, which reads it straight from LDS and runs
// while the waves go on. Only Hopper has this (wgmma), as `has_group_product` says.
#include "matrix.h"

namespace hf::matrix {

// 64 rows of a tile in LDS, 16 for each wave of a group.
template <class Of>
struct GroupRows {
    using Tile = Of;
    const void* tile;
    int mn;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool has_group_product = true;

// How the hardware finds a fragment's depth of a swizzled tile (tile/lds_tile.h) that starts at `tile`, from a row and depth on.
template <class Tile>
HF_DEVICE u64 describe(const void* tile, int mn, int depth) {
    constexpr u64 swizzle = Tile::row_bytes == 128 ? 1 : Tile::row_bytes == 64 ? 2 : 3;
    constexpr u64 next_panel = Tile::mn_major ? Tile::panel_bytes : 16, next_rows = 8 * Tile::row_bytes;
    const u32 start = (lds_address(tile) & 0x3ffff) / 16 + Tile::plain_bytes(mn, depth) / 16;
    return swizzle << 62 | next_rows / 16 << 32 | u32(start + (next_panel / 16 << 16));
}

// The instruction names each sum's register. HF_SUMS_N(X) lists, by operand number, those after the first of N.
#define HF_SUMS_8(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define HF_SUMS_16(X) HF_SUMS_8(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define HF_SUMS_24(X) HF_SUMS_16(X) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define HF_SUMS_32(X) HF_SUMS_24(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define HF_SUMS_40(X) HF_SUMS_32(X) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39)
#define HF_SUMS_48(X) HF_SUMS_40(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define HF_SUMS_56(X) HF_SUMS_48(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define HF_SUMS_64(X) HF_SUMS_56(X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define HF_SUMS_80(X) HF_SUMS_64(X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define HF_SUMS_96(X) HF_SUMS_80(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87) X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define HF_SUMS_112(X) \
    HF_SUMS_96(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103) X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111)
#define HF_SUMS_128(X) \
    HF_SUMS_112(X) X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)
#define HF_SUM_NAME(i) ", %" #i
#define HF_SUM(i) , "+f"(sums[i])
#define HF_WGMMA_OF(shape, type, names, sums, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" shape ".f32." type "." type " {" names ";" : sums : __VA_ARGS__)
#define HF_LIST(...) __VA_ARGS__
// Only 16-bit operands may be MN-major, which `layouts` says.
#define HF_WGMMA_TYPED(n, names, layouts, sums, ...)                                                                \
    {                                                                                                               \
        if constexpr (same<Kind, f16>) HF_WGMMA_OF(n "k16", "f16", names layouts, HF_LIST sums, __VA_ARGS__);       \
        else if constexpr (same<Kind, bf16>) HF_WGMMA_OF(n "k16", "bf16", names layouts, HF_LIST sums, __VA_ARGS__); \
        else HF_WGMMA_OF(n "k8", "tf32", names, HF_LIST sums, __VA_ARGS__);                                         \
    }
// `p0` to `p5` number the operands that follow the sums, so `p0` is their count.
#define HF_WGMMA(n, p0, p1, p2, p3, p4, p5)                                                                         \
    if constexpr (N == n && same<First, Registers>)                                                                 \
        HF_WGMMA_TYPED(#n, "%0" HF_SUMS_##p0(HF_SUM_NAME) "}, {%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4 ", 1, 1, 1", \
                       ", %" #p5, ("+f"(sums[0]) HF_SUMS_##p0(HF_SUM)),                                             \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(second), "n"(int(Tile::mn_major)))           \
    else if constexpr (N == n)                                                                                      \
        HF_WGMMA_TYPED(#n, "%0" HF_SUMS_##p0(HF_SUM_NAME) "}, %" #p0 ", %" #p1 ", 1, 1, 1", ", %" #p2 ", %" #p3,    \
                       ("+f"(sums[0]) HF_SUMS_##p0(HF_SUM)), "l"(describe<typename First::Tile>(a.tile, a.mn, depth)), \
                       "l"(second), "n"(int(First::Tile::mn_major)), "n"(int(Tile::mn_major)))

// Starts adding, to `N / 16` neighbouring tiles of sums, the first operand times that many rows of `tile`.
// The first operand is this wave's fragment, or the group's `GroupRows`.
template <class Kind, class Tile, int N, class First>
HF_DEVICE void group_multiply(float* sums, const First& a, const void* tile, int mn, int depth) {
    static_assert(N % 16 == 0 && (N <= 128 || (N % 32 == 0 && N <= 256)), "one instruction reads the first operand once");
    const u64 second = describe<Tile>(tile, mn, depth);
    HF_WGMMA(16, 8, 9, 10, 11, 12, 13)
    HF_WGMMA(32, 16, 17, 18, 19, 20, 21)
    HF_WGMMA(48, 24, 25, 26, 27, 28, 29)
    HF_WGMMA(64, 32, 33, 34, 35, 36, 37)
    HF_WGMMA(80, 40, 41, 42, 43, 44, 45)
    HF_WGMMA(96, 48, 49, 50, 51, 52, 53)
    HF_WGMMA(112, 56, 57, 58, 59, 60, 61)
    HF_WGMMA(128, 64, 65, 66, 67, 68, 69)
    HF_WGMMA(160, 80, 81, 82, 83, 84, 85)
    HF_WGMMA(192, 96, 97, 98, 99, 100, 101)
    HF_WGMMA(224, 112, 113, 114, 115, 116, 117)
    HF_WGMMA(256, 128, 129, 130, 131, 132, 133)
}

HF_DEVICE void open_group_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HF_DEVICE void close_group_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
HF_DEVICE void wait_group_batches() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory"); }

#else
#if HF_CPU && HF_HAS_TMA
constexpr bool has_group_product = true;
#else
constexpr bool has_group_product = false;
#endif

// Hopper's form of the cpu device has each wave do its share at once.
template <class Kind, class Tile, int N, class First>
HF_DEVICE void group_multiply(float* sums, const First& a, const void* tile, int mn, int depth) {
    using Elem = Either<same<Kind, tf32>, float, Kind>;
    if constexpr (same<First, Registers>) {
        using Op = CoreOp<Kind, false, Tile::mn_major, false>;
        for (int n = 0; n < N; n += 16) {
            const auto at = [&](int j, int k) { return Tile::at(static_cast<const Elem*>(tile), mn + n + j, depth + k); };
            Op::multiply(sums + n / 2, a, Op::template load<Second>(at));
        }
    } else {
        using Rows = typename First::Tile;
        const auto at = [&](int i, int k) { return Rows::at(static_cast<const Elem*>(a.tile), a.mn + wave() % 4 * 16 + i, depth + k); };
        group_multiply<Kind, Tile, N>(sums, CoreOp<Kind, Rows::mn_major, false, false>::template load<matrix::First>(at), tile, mn, depth);
    }
}

HF_DEVICE void open_group_batch() {}
HF_DEVICE void close_group_batch() {}
template <int Pending> HF_DEVICE void wait_group_batches() {}
#endif

}  // namespace hf::matrix
