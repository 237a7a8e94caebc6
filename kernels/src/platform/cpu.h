// The platform header on the cpu back end. common.h lists what it provides.
#define HF_DEVICE inline
#define HF_MEMCPY __builtin_memcpy
#define HF_UNROLL
#define HF_NO_UNROLL
#define HF_KERNEL_FITTING(name, threads, blocks, ...)                                                            \
    static void name##_body(__VA_ARGS__);                                                                        \
    extern "C" __attribute__((visibility("default"))) void name(HfLaunch* launch) {                              \
        hf::fibers::run_grid(launch, threads, [](void** params) { hf::fibers::call(name##_body, name##_body, params); }); \
    }                                                                                                            \
    static void name##_body(__VA_ARGS__)
#define __device__
#define __forceinline__ inline
#define __shared__ static
#include "types.h"
#include "portable.h"
#include "fibers.h"

inline void __syncthreads() { hf::fibers::meet(hf::fibers::block); }
inline void __threadfence() {}

template <class Number>
inline Number atomicAdd(Number* at, Number value) {
    const Number old = *at;
    *at = old + value;
    return old;
}

template <class Number>
inline Number atomicMax(Number* at, Number value) {
    const Number old = *at;
    *at = old < value ? value : old;
    return old;
}

template <class Number>
inline Number atomicMin(Number* at, Number value) {
    const Number old = *at;
    *at = value < old ? value : old;
    return old;
}

extern "C" {
float sqrtf(float) noexcept;
double sqrt(double) noexcept;
float fabsf(float) noexcept;
double fabs(double) noexcept;
float fmaxf(float, float) noexcept;
double fmax(double, double) noexcept;
float fminf(float, float) noexcept;
double fmin(double, double) noexcept;
}

namespace hf {

inline float widen(f16 value) {
    const u32 sign = u32(value.bits & 0x8000) << 16, rest = u32(value.bits & 0x7fff) << 13;
    if (rest >= 0x0f800000) return bit_cast<float>(sign | 0x7f800000 | rest);
    if (rest >= 0x00800000) return bit_cast<float>(sign | (rest + (112 << 23)));
    return bit_cast<float>(sign | bit_cast<u32>(float(rest >> 13) * 0x1p-24f));
}

inline f16 to_f16(float value) {
    const u32 sign = bit_cast<u32>(value) >> 16 & 0x8000, rest = bit_cast<u32>(value) & 0x7fffffff;
    if (rest > 0x7f800000) return {0x7fff};
    if (rest >= 0x47800000) return {u16(sign | 0x7c00)};
    // Adding a half lets the float unit round a subnormal into the low bits.
    if (rest < 0x38800000) return {u16(sign | (bit_cast<u32>(fabsf(value) + 0.5f) & 0x7ff))};
    return {u16(sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13)};
}

inline void* lds_base() { return fibers::launch->lds; }
inline u32 multiply_high(u32 left, u32 right) { return u64(left) * right >> 32; }

inline u32 shuffle_word(u32 word, int lane) {
    struct Post { u32 word, result; int lane; } mine{word, 0, lane & (HF_WAVE - 1)};
    fibers::wave_collective(&mine, [](void** lanes) {
        Post** posts = reinterpret_cast<Post**>(lanes);
        for (int i = 0; i < HF_WAVE; ++i)
            if (posts[i]) posts[i]->result = posts[posts[i]->lane] ? posts[posts[i]->lane]->word : ~0u;
    });
    return mine.result;
}

inline u32 shuffle_xor_word(u32 word, int mask) { return shuffle_word(word, fibers::current ^ mask); }

struct Quad { u32 at[4]; };
struct Pair { u32 at[2]; };

// A GPU faults on a misaligned access, so the cpu must not forgive one.
inline void check_aligned(const void* at, unsigned bytes) {
    if (reinterpret_cast<u64>(at) % bytes) fibers::fail("a misaligned vector access");
}

template <class Word> inline Word read_word(const Word* from) { return check_aligned(from, sizeof(Word)), *from; }
template <class Word> inline void write_word(Word* to, Word word) { check_aligned(to, sizeof(Word)), *to = word; }
template <class Word> inline Word read_word_once(const Word* from) { return read_word(from); }
template <class Word> inline void write_word_once(Word* to, Word word) { write_word(to, word); }

}  // namespace hf
#include "common.h"
