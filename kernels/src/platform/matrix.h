// The tile operation: a wave adds to a 16 x 16 tile of fp32 sums the product of two fragments,
//
//     sums[i][j] += first[i][k] * second[j][k], over k < depth.
//
// Both fragments are 16 "lines" of `depth` elements. In LDS an operand is depth-major, with 16 aligned bytes of one
// line together, or line-major, with 16 aligned bytes of neighbouring lines together. `TileOp` provides:
//
//     load<Side>(at)           a fragment; at(line, depth) gives an element's address in LDS
//     multiply(sums, a, b)     on float sums[results], this lane's share of the tile
//     first(r), second(r)      where this lane's result r lies; each `run` results are neighbours along `second`
//
// All of a wave's lanes take part. It runs on the matrix cores for 16-bit types, and else as fp32 multiply-adds.
#include "async_copy.h"

namespace hf::matrix {

enum Side { First, Second };

#if HF_MATRIX_MFMA
constexpr int held = 4, run = 4;
#elif HF_MATRIX_WMMA_GFX11
constexpr int held = 16, run = 1;
#elif HF_MATRIX_WMMA_GFX12
constexpr int held = 8, run = 8;
#else
constexpr int held = 8, run = 2;
#endif
constexpr int results = 256 / HF_WAVE;

// A lane's `held` elements of a 16 x 16 operand.
using Registers = Vec<u32, held / 2>;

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

// Ends one of an unrolled run of steps. AMD's compiler would else load all their fragments first, and spill.
HF_DEVICE void end_step() {
#if HF_AMD
    __builtin_amdgcn_sched_barrier(0);
#endif
}

// The one line of a depth-major first operand whose address this lane asks for, on the matrix cores.
HF_DEVICE int own_line() { return lane() % 16; }

template <class Half, bool FirstLineMajor, bool SecondLineMajor>
struct CoreOp {
    static constexpr int depth = 16, run = matrix::run;
    template <Side> using Fragment = Registers;

#if HF_MATRIX_MMA
    static HF_DEVICE int first(int r) { return lane() / 4 + r / 2 % 2 * 8; }
    static HF_DEVICE int second(int r) { return lane() % 4 * 2 + r % 2 + r / 4 * 8; }

    // Four 8 x 8 quarters, each addressed by eight lanes, in the order in which the instruction takes its registers.
    template <Side Which, class At>
    static HF_DEVICE Registers load(At at) {
        const int row = lane() % 8, low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
        const int line = Which == First ? low : high, deep = Which == First ? high : low;
        if constexpr (Which == First ? FirstLineMajor : SecondLineMajor) return load_quarters<true>(at(line, deep + row));
        else return load_quarters<false>(at(line + row, deep));
    }

    static HF_DEVICE void multiply(float* sums, const Registers& a, const Registers& b) { instruction<Half>(sums, a, b); }
#else
    static HF_DEVICE int first(int) { return lane() % 16; }
    static HF_DEVICE int second(int r) { return run == 1 ? 2 * r + lane() / 16 : lane() / 16 * run + r; }

    template <Side Which, class At>
    static HF_DEVICE Registers load(At at) {
        constexpr int width = (Which == First ? FirstLineMajor : SecondLineMajor) ? 1 : min(held, 8);
        Vec<Vec<Half, width>, held / width> parts;
        HF_UNROLL for (int i = 0; i < held / width; ++i)
            parts[i] = hf::load<width>(at(lane() % 16, lane() / 16 * held % 16 + i * width));
        return bit_cast<Registers>(parts);
    }

    // AMD's results run along the instruction's A operand, so that is the second one here.
    static HF_DEVICE void multiply(float* sums, const Registers& a, const Registers& b) { instruction<Half>(sums, b, a); }
#endif
};

// Each lane has 4 second lines and 1 or 2 first ones, chosen so that its loads are wide and meet no bank twice.
template <class Elem, bool FirstLineMajor, bool SecondLineMajor>
struct VectorOp {
    static constexpr int depth = 4, run = 2, firsts = results / 4;
    template <Side Which> struct Fragment { float at[Which == First ? firsts : 4][depth]; };

    // In each four lanes, two share their first lines and two their second: NVIDIA's LDS serves such pairs at once.
    static HF_DEVICE int down() { return lane() / 2 % 8 + lane() / 32 * 8; }
    static HF_DEVICE int across() { return lane() % 2 + lane() / 16 % 2 * 2; }
    static HF_DEVICE int first(int r) { return FirstLineMajor ? down() * firsts + r / 4 : down() + r / 4 * 8; }
    static HF_DEVICE int second(int r) {
        return SecondLineMajor ? across() * 4 + r % 4 : across() * 2 + r % 2 + r % 4 / 2 * 8;
    }

    template <Side Which, class At>
    static HF_DEVICE Fragment<Which> load(At at) {
        constexpr int lines = Which == First ? firsts : 4;
        Fragment<Which> fragment;
        if constexpr (Which == First ? FirstLineMajor : SecondLineMajor) {
            HF_UNROLL for (int k = 0; k < depth; ++k) {
                const auto values = convert<float>(hf::load<lines>(at(Which == First ? first(0) : second(0), k)));
                HF_UNROLL for (int i = 0; i < lines; ++i) fragment.at[i][k] = values[i];
            }
        } else {
            HF_UNROLL for (int i = 0; i < lines; ++i) {
                const auto values = convert<float>(hf::load<depth>(at(Which == First ? first(4 * i) : second(i), 0)));
                HF_UNROLL for (int k = 0; k < depth; ++k) fragment.at[i][k] = values[k];
            }
        }
        return fragment;
    }

    static HF_DEVICE void multiply(float* sums, const Fragment<First>& a, const Fragment<Second>& b) {
        HF_UNROLL for (int k = 0; k < depth; ++k)
            HF_UNROLL for (int r = 0; r < results; ++r) sums[r] += a.at[r / 4][k] * b.at[r % 4][k];
    }
};

#if HF_MATRIX_NONE
template <class Elem> constexpr bool on_cores = false;
#else
template <class Elem> constexpr bool on_cores = is_half<Elem>;
#endif

template <class Elem, bool FirstLineMajor, bool SecondLineMajor>
using TileOp = Either<on_cores<Elem>, CoreOp<Elem, FirstLineMajor, SecondLineMajor>,
                      VectorOp<Elem, FirstLineMajor, SecondLineMajor>>;

}  // namespace hf::matrix
