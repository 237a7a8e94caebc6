// The tile operation: a wave adds to a 16 x 16 tile of fp32 sums the product of two fragments,
//
//     sums[i][j] += first[i][k] * second[j][k], over k < depth.
//
// Both fragments are 16 rows of `depth` elements, and `mn` numbers a row. In LDS an operand is K-major, with 16 aligned
// bytes of one row together, or MN-major, with those of neighbouring rows together. `TileOp` provides:
//
//     load<Side>(at)           a fragment; at(mn, depth) gives an element's address in LDS
//     multiply(sums, a, b)     on float sums[results], this lane's share of the tile
//     first(r), second(r)      where this lane's result r lies; each `run` results are neighbours along `second`
//     m_per_lane               on the matrix cores: how many of the first operand's rows a lane's results lie on
//     load_tile, store_tile    if `moves_tiles`: 16-bit values in the results' places, from or to LDS in one instruction
//
// All of a wave's lanes take part. It runs on the matrix cores where they take the type, and else on the
// vector units. On the matrix cores, a 16-bit operand can be MN-major only on NVIDIA's GPUs and on gfx950.
#include "async_copy.h"
#include "instruction_order.h"
#include "packed.h"

// HF_KERNEL_FITTING for a kernel that uses the tile operation. Where a wave could have 512 registers, it gets 256.
// Otherwise AMD's compiler keeps the sums in the upper half, and moves them in and out on every pass of a loop.
#if HF_AMD && HF_MATRIX_MFMA && !defined(__gfx908__)
#define HF_MATRIX_KERNEL(name, ...) HF_KERNEL_FITTING(__attribute__((amdgpu_waves_per_eu(2))) name, __VA_ARGS__)
#else
#define HF_MATRIX_KERNEL HF_KERNEL_FITTING
#endif

namespace hf::matrix {

enum Side { First, Second };

// In place of an element type: floats of which the product may ignore the last 13 bits.
struct tf32 { u32 bits; };
// And floats that are multiplied as two such parts each, which keeps the accuracy of fp32.
struct tf32_parts;
// And fp16 values that are multiplied as floats, so that HF_HAS_FLUSHING_FP16 does not lose the small ones.
struct f16_widened;

// How elements may be multiplied: the values of the build parameter MATH.
enum Math { AsGiven, InTf32, InTf32Parts, Widened };

// A lane's share of a fragment, and how deep a fragment is. MFMA's are two instructions deep, so that a lane reads 16
// bytes: a narrower read would use half of the banks.
#if HF_MATRIX_MFMA
constexpr int held_words = 4, depth_bytes = 64, run = 4;
#elif HF_MATRIX_WMMA_GFX11
constexpr int held_words = 8, depth_bytes = 32, run = 1;
#elif HF_MATRIX_WMMA_GFX12
constexpr int held_words = 4, depth_bytes = 32, run = 8;
#else
constexpr int held_words = 4, depth_bytes = 32, run = 2;
#endif
// The best width for the rows of a tile in LDS that is filled in the order of its bytes. AMD does not publish which
// lanes of RDNA are served together, and rows of one piece have no conflicts in any likely order.
#if HF_MATRIX_WMMA_GFX12
constexpr int packed_row_bytes = 16;
#else
constexpr int packed_row_bytes = depth_bytes;
#endif
constexpr int results = 256 / HF_WAVE;

// Which row of an MN-major tile holds a depth. Half a wave of gfx950 reads depths 0 to 3 and 8 to 11 at once, and only
// eight neighbouring rows cover every bank.
template <class Elem>
HF_DEVICE unsigned row_of_depth(unsigned depth) {
    return depth_bytes == 64 && sizeof(Elem) == 2 ? (depth & ~12u) | (depth & 4) << 1 | (depth & 8) >> 1 : depth;
}

// Words, since AMD's compiler reads part of a vector of 16-bit structs twice.
using Registers = Vec<u32, held_words>;

}  // namespace hf::matrix

#if HF_CPU
#include "matrix_cpu.h"
#elif HF_AMD
#include "matrix_amd.h"
#else
#include "matrix_nvidia.h"
#endif

namespace hf::matrix {

// Keeps the compiler from moving the making or the use of a sum across this point.
HF_DEVICE void pin(float& sum) {
#if HF_NVIDIA && defined(__CUDA_ARCH_FEAT_SM90_ALL)
    asm volatile("" : "+f"(sum) :: "memory");
#elif HF_AMD && !HF_MATRIX_MFMA
    asm volatile("" : "+v"(sum));
#endif
}

// `Alternating` suits a first operand whose rows lie 16 bytes apart, and whose 16-byte pieces of depth lie an even
// number of rows apart. Lanes that read different pieces then take the rows in an order that meets no bank twice.
template <class Kind, bool FirstMnMajor, bool SecondMnMajor, bool Alternating>
struct CoreOp {
    static constexpr int depth = depth_bytes / sizeof(Kind), piece = 16 / sizeof(Kind), run = matrix::run;
    // Whether a step's fragments are read during the step before. It pays where few waves share a SIMD.
    static constexpr bool reads_ahead = depth_bytes == 64;
    template <Side> using Fragment = Registers;
    template <Side Which> static constexpr bool mn_major = Which == First ? FirstMnMajor : SecondMnMajor;

    template <class Elem>
    static HF_DEVICE u32 word_at(const Elem* at) { return *reinterpret_cast<const u32*>(at); }

#if HF_MATRIX_MMA
    // The one row of a K-major first operand whose address this lane asks for.
    static HF_DEVICE int own_mn() { return lane() % 16; }
    static constexpr int m_per_lane = 2;
    static HF_DEVICE int first(int r) { return lane() / 4 + r / 2 % 2 * 8; }
    static HF_DEVICE int second(int r) { return lane() % 4 * 2 + r % 2 + r / 4 * 8; }

    // Four quarters of 8 rows by 16 bytes, in the order in which the instruction takes its registers.
    template <Side Which, class At>
    static HF_DEVICE Registers load(At at) {
        if constexpr (mn_major<Which> && sizeof(Kind) == 4) {
            // Any order of the depths gives the same sum, and if both operands can follow it, one has no conflicts.
            constexpr bool paired = FirstMnMajor && SecondMnMajor;
            Registers words;
            HF_UNROLL for (int i = 0; i < 4; ++i) {
                const int mn = Which == First ? i % 2 : i / 2, deep = Which == First ? i / 2 : i % 2;
                words[i] = word_at(at(lane() / 4 + 8 * mn, paired ? lane() % 4 * 2 + deep : lane() % 4 + 4 * deep));
            }
            return words;
        } else {
            const int row = lane() % 8, low = lane() / 8 % 2, high = lane() / 16;
            const int mn = (Which == First ? low : high) * 8, deep = (Which == First ? high : low) * piece;
            if constexpr (mn_major<Which>) return load_quarters<true>(at(mn, deep + row));
            else return load_quarters<false>(at(mn + row, deep));
        }
    }

    static HF_DEVICE void multiply(float* sums, const Registers& a, const Registers& b) { instruction<Kind>(sums, a, b); }

    static constexpr bool moves_tiles = has_quarter_store && sizeof(Kind) == 2;

    // The tile's 16 rows in LDS are `pitch` apart, and run along M or N.
    template <bool AlongFirst>
    static HF_DEVICE int own_row(int pitch) {
        const int row = lane() % 8, low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
        return AlongFirst ? (high + row) * pitch + low : (low + row) * pitch + high;
    }

    template <bool AlongFirst>
    static HF_DEVICE Vec<Kind, results> load_tile(const Kind* tile, int pitch) {
        return bit_cast<Vec<Kind, results>>(load_quarters<AlongFirst>(tile + own_row<AlongFirst>(pitch)));
    }

    template <bool AlongFirst>
    static HF_DEVICE void store_tile(Kind* tile, int pitch, const Vec<Kind, results>& values) {
        store_quarters<AlongFirst>(tile + own_row<AlongFirst>(pitch), bit_cast<Registers>(values));
    }
#else
    static constexpr bool moves_tiles = false;
    static constexpr int m_per_lane = 1;

    static HF_DEVICE int own_mn() {
        const int mn = lane() % 16;
        return Alternating && held_words == 4 ? mn / 8 * 8 + mn % 4 * 2 + (mn / 4 ^ mn / 8) % 2 : mn;
    }
    static HF_DEVICE int first(int) { return own_mn(); }
    static HF_DEVICE int second(int r) { return run == 1 ? 2 * r + lane() / 16 : lane() / 16 * run + r; }

    template <Side Which, class At>
    static HF_DEVICE Registers load(At at) {
        const int mn = Which == First ? own_mn() : lane() % 16, deep = lane() / 16 * (held_words / 4 * piece) % depth;
        Registers words;
        HF_UNROLL for (int i = 0; i < held_words; i += mn_major<Which> ? 4 / sizeof(Kind) : 4) {
            if constexpr (mn_major<Which> && sizeof(Kind) == 2) {
                static_assert(!Alternating && depth_bytes == 64, "elsewhere it is transposed on its way into LDS");
                const auto part = load_transposed(at(mn % 4 * 4, (deep + mn / 4) | 2 * i));
                words[i] = part[0], words[i + 1] = part[1];
            } else if constexpr (mn_major<Which>) {
                words[i] = word_at(at(mn, deep + i));
            } else {
                const auto part = hf::load<4>(reinterpret_cast<const u32*>(at(mn, deep + i / 4 * piece)));
                HF_UNROLL for (int j = 0; j < 4; ++j) words[i + j] = part[j];
            }
        }
        return words;
    }

    // AMD's results run along the instruction's A operand, so that is the second one here.
    static HF_DEVICE void multiply(float* sums, const Registers& a, const Registers& b) { instruction<Kind>(sums, b, a); }
#endif
};

// A float is a high part, rounded to TF32, plus a low one. Three of the four products of the parts are within 2^-21 of
// the whole product. The matrix cores cut their sums towards zero, so they sum one step only and the rest is rounded.
template <bool FirstMnMajor, bool SecondMnMajor>
struct PartsOp : CoreOp<tf32, FirstMnMajor, SecondMnMajor, false> {
    using Core = CoreOp<tf32, FirstMnMajor, SecondMnMajor, false>;
    struct Parts { Registers high, low; };
    template <Side> using Fragment = Parts;

    template <Side Which, class At>
    static HF_DEVICE Parts load(At at) {
        const auto whole = bit_cast<Vec<float, held_words>>(Core::template load<Which>(at));
        Parts parts;
        HF_UNROLL for (int i = 0; i < held_words; ++i) {
            // The high part stays finite, so an infinity or a NaN is all in the low one.
            parts.high[i] = bit_cast<u32>(within(whole[i], 0x1.ffcp127f)) + 0x1000 & ~0x1fffu;
            parts.low[i] = bit_cast<u32>(whole[i] - bit_cast<float>(parts.high[i]));
        }
        return parts;
    }

    static HF_DEVICE void multiply(float* sums, const Parts& a, const Parts& b) {
        float step[results] = {};
        Core::multiply(step, a.low, b.high);
        Core::multiply(step, a.high, b.low);
        Core::multiply(step, a.high, b.high);
        HF_UNROLL for (int r = 0; r < results; ++r) sums[r] += step[r];
    }

    static HF_DEVICE float within(float value, float most) {
#if HF_NVIDIA && __CUDA_ARCH__ >= 860
        asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(most));
        return value;
#else
        return fmaxf(fminf(value, most), -most);
#endif
    }
};

// Each half of a fragment's registers widens to a whole fragment of floats.
template <bool FirstMnMajor, bool SecondMnMajor, bool Alternating>
struct WidenedOp : CoreOp<f16, FirstMnMajor, SecondMnMajor, Alternating> {
    static HF_DEVICE void multiply(float* sums, const Registers& a, const Registers& b) {
        struct Halves { Registers first, second; };
        const auto widened = [](const Registers& words) {
            return bit_cast<Halves>(convert<float>(bit_cast<Vec<f16, 2 * held_words>>(words)));
        };
        const Halves left = widened(a), right = widened(b);
        CoreOp<float, false, false, false>::multiply(sums, left.first, right.first);
        CoreOp<float, false, false, false>::multiply(sums, left.second, right.second);
    }
};

// RDNA 3 and later issue two multiply-adds as one if their factors lie in different banks of registers. One depth of
// every row tends to lie in the same bank, so neighbouring sums take the depths in different orders.
#if HF_MATRIX_WMMA_GFX11 || HF_MATRIX_WMMA_GFX12
constexpr bool issues_pairs = true;
#else
constexpr bool issues_pairs = false;
#endif

// Each lane has 4 rows of the second operand and 1 or 2 of the first, chosen so that its loads are wide and meet no bank twice.
template <class Elem, bool FirstMnMajor, bool SecondMnMajor>
struct VectorOp {
    static constexpr int depth = 4, run = 2, firsts = results / 4;
    static constexpr bool reads_ahead = false, moves_tiles = false;
    template <Side Which> struct Fragment { float at[Which == First ? firsts : 4][depth]; };

    // In each four lanes, two share their M and two their N: NVIDIA's LDS serves such pairs at once.
    static HF_DEVICE int down() { return lane() / 2 % 8 + lane() / 32 * 8; }
    static HF_DEVICE int across() { return lane() % 2 + lane() / 16 % 2 * 2; }
    static HF_DEVICE int first(int r) { return FirstMnMajor ? down() * firsts + r / 4 : down() + r / 4 * 8; }
    static HF_DEVICE int second(int r) {
        return SecondMnMajor ? across() * 4 + r % 4 : across() * 2 + r % 2 + r % 4 / 2 * 8;
    }

    template <Side Which, class At>
    static HF_DEVICE Fragment<Which> load(At at) {
        constexpr int rows = Which == First ? firsts : 4;
        Fragment<Which> fragment;
        if constexpr (Which == First ? FirstMnMajor : SecondMnMajor) {
            HF_UNROLL for (int k = 0; k < depth; ++k) {
                const auto values = convert<float>(hf::load<rows>(at(Which == First ? first(0) : second(0), k)));
                HF_UNROLL for (int i = 0; i < rows; ++i) fragment.at[i][k] = values[i];
            }
        } else {
            HF_UNROLL for (int i = 0; i < rows; ++i) {
                const auto values = convert<float>(hf::load<depth>(at(Which == First ? first(4 * i) : second(i), 0)));
                HF_UNROLL for (int k = 0; k < depth; ++k) fragment.at[i][k] = values[k];
            }
        }
        return fragment;
    }

    static HF_DEVICE void multiply(float* sums, const Fragment<First>& a, const Fragment<Second>& b) {
        HF_UNROLL for (int turn = 0; turn < depth; ++turn)
            HF_UNROLL for (int r = 0; r < results; ++r) {
                const int k = issues_pairs ? turn ^ r % 2 : turn;
                sums[r] += a.at[r / 4][k] * b.at[r % 4][k];
            }
    }
};

// The same for fp16 with HF_HAS_DOT_FP16. A fragment keeps each two depths as one word.
template <bool FirstMnMajor, bool SecondMnMajor>
struct DotOp : VectorOp<f16, FirstMnMajor, SecondMnMajor> {
    using Lanes = VectorOp<f16, FirstMnMajor, SecondMnMajor>;
    static constexpr int pairs = Lanes::depth / 2;
    template <Side Which> struct Fragment { Vec<u32, pairs> at[Which == First ? Lanes::firsts : 4]; };

    template <Side Which, class At>
    static HF_DEVICE Fragment<Which> load(At at) {
        constexpr int rows = Which == First ? Lanes::firsts : 4;
        const auto mn = [](int i) { return Which == First ? Lanes::first(4 * i) : Lanes::second(i); };
        const auto words = [&](int i, int k) { return reinterpret_cast<const u32*>(at(mn(i), k)); };
        Fragment<Which> fragment;
        if constexpr (Which == First ? FirstMnMajor : SecondMnMajor) {
            HF_UNROLL for (int pair = 0; pair < pairs; ++pair) {
                const auto even = hf::load<rows / 2>(words(0, 2 * pair)), odd = hf::load<rows / 2>(words(0, 2 * pair + 1));
                HF_UNROLL for (int i = 0; i < rows; ++i) fragment.at[i][pair] = pair_halves(even[i / 2], odd[i / 2], i % 2);
            }
        } else {
            HF_UNROLL for (int i = 0; i < rows; ++i) fragment.at[i] = hf::load<pairs>(words(i, 0));
        }
        return fragment;
    }

    static HF_DEVICE void multiply(float* sums, const Fragment<First>& a, const Fragment<Second>& b) {
        HF_UNROLL for (int pair = 0; pair < pairs; ++pair)
            HF_UNROLL for (int r = 0; r < results; ++r) sums[r] = add_dot(sums[r], a.at[r / 4][pair], b.at[r % 4][pair]);
    }
};

template <class Kind> constexpr bool has_dots = false;
#if HF_HAS_DOT_FP16
template <> constexpr bool has_dots<f16> = true;
#endif

template <class Kind> constexpr bool on_cores = false;
#if !HF_MATRIX_NONE
template <> constexpr bool on_cores<f16> = true;
template <> constexpr bool on_cores<bf16> = true;
#endif
#if HF_HAS_MATRIX_FP32
template <> constexpr bool on_cores<float> = true;
#endif
#if HF_HAS_MATRIX_TF32
template <> constexpr bool on_cores<tf32> = true;
#endif

// How elements are multiplied. TF32 is a permission: a target without it computes in full fp32.
template <class Elem, int How>
using KindOf = Either<How == Widened, f16_widened,
                      Either<How == AsGiven || !same<Elem, float> || !on_cores<tf32>, Elem, Either<How == InTf32, tf32, tf32_parts>>>;

template <class Kind, bool FirstMnMajor, bool SecondMnMajor, bool Alternating = false>
using TileOp = Either<same<Kind, tf32_parts>, PartsOp<FirstMnMajor, SecondMnMajor>,
               Either<same<Kind, f16_widened>, WidenedOp<FirstMnMajor, SecondMnMajor, Alternating>,
               Either<on_cores<Kind>, CoreOp<Kind, FirstMnMajor, SecondMnMajor, Alternating>,
               Either<has_dots<Kind>, DotOp<FirstMnMajor, SecondMnMajor>, VectorOp<Kind, FirstMnMajor, SecondMnMajor>>>>>;

}  // namespace hf::matrix
