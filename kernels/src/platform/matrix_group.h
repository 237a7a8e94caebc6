// Four waves that share their second operand can multiply as one group, which reads it straight from LDS and runs
// while the waves go on. Only Hopper has this (wgmma); elsewhere `has_group_product` is false.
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

#define HF_SUMS_8(i)                                                                                    \
    "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
        "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define HF_SUMS_16(i) HF_SUMS_8(i), HF_SUMS_8(i + 8)
#define HF_SUMS_32(i) HF_SUMS_16(i), HF_SUMS_16(i + 16)
#define HF_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define HF_NAMES_16 HF_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HF_NAMES_32 HF_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HF_NAMES_64                                                                            \
    HF_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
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
// `p0` to `p5` name the operands that follow the sums.
#define HF_WGMMA(n, names, sums, p0, p1, p2, p3, p4, p5)                                                            \
    {                                                                                                               \
        if constexpr (same<First, Registers>)                                                                       \
            HF_WGMMA_TYPED(n, names "}, {" p0 ", " p1 ", " p2 ", " p3 "}, " p4 ", 1, 1, 1", ", " p5, sums,          \
                           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(second), "n"(int(Tile::mn_major)))       \
        else                                                                                                        \
            HF_WGMMA_TYPED(n, names "}, " p0 ", " p1 ", 1, 1, 1", ", " p2 ", " p3, sums,                            \
                           "l"(describe<typename First::Tile>(a.tile, a.mn, depth)), "l"(second),                   \
                           "n"(int(First::Tile::mn_major)), "n"(int(Tile::mn_major)))                               \
    }

// Starts adding, to `N / 16` neighbouring tiles of sums, the first operand times that many rows of `tile`.
// The first operand is this wave's fragment, or the group's `GroupRows`.
template <class Kind, class Tile, int N, class First>
HF_DEVICE void group_multiply(float* sums, const First& a, const void* tile, int mn, int depth) {
    constexpr int now = N >= 128 ? 128 : N >= 64 ? 64 : N >= 32 ? 32 : 16;
    const u64 second = describe<Tile>(tile, mn, depth);
    if constexpr (now == 16) HF_WGMMA("16", HF_NAMES_8, (HF_SUMS_8(0)), "%8", "%9", "%10", "%11", "%12", "%13")
    if constexpr (now == 32) HF_WGMMA("32", HF_NAMES_16, (HF_SUMS_16(0)), "%16", "%17", "%18", "%19", "%20", "%21")
    if constexpr (now == 64) HF_WGMMA("64", HF_NAMES_32, (HF_SUMS_32(0)), "%32", "%33", "%34", "%35", "%36", "%37")
    if constexpr (now == 128)
        HF_WGMMA("128", HF_NAMES_64, (HF_SUMS_32(0), HF_SUMS_32(32)), "%64", "%65", "%66", "%67", "%68", "%69")
    if constexpr (N > now) group_multiply<Kind, Tile, N - now>(sums + now / 2, a, tile, mn + now, depth);
}

HF_DEVICE void open_group_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HF_DEVICE void close_group_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
HF_DEVICE void wait_group_batches() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory"); }

#else
constexpr bool has_group_product = false;
template <class Kind, class Tile, int N, class First>
HF_DEVICE void group_multiply(float*, const First&, const void*, int, int) {}
HF_DEVICE void open_group_batch() {}
HF_DEVICE void close_group_batch() {}
template <int Pending> HF_DEVICE void wait_group_batches() {}
#endif

}  // namespace hf::matrix
