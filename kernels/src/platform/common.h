// What every kernel may use, on every back end. It comes before the build parameters and the kernel's own file.
//
// From HIP: threadIdx, blockIdx, blockDim, gridDim, __shared__, __syncthreads, __threadfence, atomicAdd, atomicMin,
// atomicMax, and sqrt, fabs, fmin and fmax with their float forms.
//
// Macros: HF_WAVE is the wave size, and one of HF_AMD, HF_NVIDIA and HF_CPU is 1. HF_DEVICE marks a function, and
// HF_UNROLL and HF_NO_UNROLL a loop. A kernel is declared with its block size:
//
//     HF_KERNEL(scale, 256, const T* __restrict__ x, T* __restrict__ y, int count) { ... }
//
// HF_KERNEL_FITTING(name, threads, blocks, ...) also asks that so many blocks fit one compute unit's registers.
// Asynchronous copies are in platform/async_copy.h, and the matrix tile operation is in platform/matrix.h.
#define HF_KERNEL(name, threads, ...) HF_KERNEL_FITTING(name, threads, 1, __VA_ARGS__)

namespace hf {

template <class Number> HF_DEVICE constexpr Number min(Number a, Number b) { return b < a ? b : a; }
template <class Number> HF_DEVICE constexpr Number max(Number a, Number b) { return a < b ? b : a; }
template <class Number> HF_DEVICE constexpr Number ceil_div(Number a, Number b) { return (a + b - 1) / b; }
template <class Number> HF_DEVICE constexpr Number round_up(Number a, Number b) { return ceil_div(a, b) * b; }

HF_DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
HF_DEVICE bool is_finite(float value) { return fabsf(value) < infinity(); }
HF_DEVICE int lane() { return threadIdx.x % HF_WAVE; }
HF_DEVICE int wave() { return threadIdx.x / HF_WAVE; }

// The block's dynamic LDS, aligned to 16 bytes.
template <class Elem>
HF_DEVICE Elem* lds() { return static_cast<Elem*>(lds_base()); }

template <class Elem> constexpr bool is_half = same<Elem, f16> || same<Elem, bf16>;

// Between any two element types, rounding to the nearest.
template <class To, class From>
HF_DEVICE To convert(From value) {
    if constexpr (same<To, From>) return value;
    else if constexpr (is_half<From>) return convert<To>(widen(value));
    else if constexpr (same<To, f16>) return to_f16(float(value));
    else if constexpr (same<To, bf16>) return to_bf16(float(value));
    else return To(value);
}

template <class To, class From, int Count>
HF_DEVICE Vec<To, Count> convert(const Vec<From, Count>& from) {
    Vec<To, Count> to;
    if constexpr (Count % 2 == 0 && is_half<To> && same<From, float>) {
        Vec<u32, Count / 2> pairs;
        HF_UNROLL for (int i = 0; i < Count / 2; ++i) pairs[i] = narrow_pair<To>(from[2 * i], from[2 * i + 1]);
        to = bit_cast<Vec<To, Count>>(pairs);
    } else if constexpr (Count % 2 == 0 && is_half<From> && same<To, float>) {
        const auto pairs = bit_cast<Vec<u32, Count / 2>>(from);
        HF_UNROLL for (int i = 0; i < Count / 2; ++i) {
            const Vec<float, 2> wide = widen_pair<From>(pairs[i]);
            to[2 * i] = wide[0];
            to[2 * i + 1] = wide[1];
        }
    } else {
        HF_UNROLL for (int i = 0; i < Count; ++i) to[i] = convert<To>(from[i]);
    }
    return to;
}

// The widest single access that moves `Bytes`, a power of two.
template <int Bytes>
using Word = Either<(Bytes >= 16), Quad, Either<Bytes == 8, Pair, Either<Bytes == 4, u32, Either<Bytes == 2, u16, u8>>>>;

// Loads `Count` elements, a power of two, from global memory or LDS, in accesses of up to 16 bytes.
// `Once` marks global data that will not be read again, so that it does not push other data out of the caches.
template <int Count, bool Once = false, class Elem>
HF_DEVICE Vec<Elem, Count> load(const Elem* from) {
    using Part = Word<sizeof(Elem) * Count>;
    Vec<Part, sizeof(Elem) * Count / sizeof(Part)> parts;
    HF_UNROLL for (int i = 0; i < int(sizeof parts / sizeof(Part)); ++i) {
        if constexpr (Once) parts[i] = read_word_once(reinterpret_cast<const Part*>(from) + i);
        else parts[i] = read_word(reinterpret_cast<const Part*>(from) + i);
    }
    return bit_cast<Vec<Elem, Count>>(parts);
}

// The same, but zeros, with no access, unless `wanted`.
template <int Count, class Elem>
HF_DEVICE Vec<Elem, Count> load_if(bool wanted, const Elem* from) {
    static_assert(sizeof(Elem) * Count <= 16, "load_if makes one access");
    using Part = Word<sizeof(Elem) * Count>;
    Part part{};
    if (wanted) part = read_word(reinterpret_cast<const Part*>(from));
    return bit_cast<Vec<Elem, Count>>(part);
}

template <bool Once = false, class Elem, int Count>
HF_DEVICE void store(Elem* to, const Vec<Elem, Count>& values) {
    using Part = Word<sizeof(Elem) * Count>;
    const auto parts = bit_cast<Vec<Part, sizeof(Elem) * Count / sizeof(Part)>>(values);
    HF_UNROLL for (int i = 0; i < int(sizeof parts / sizeof(Part)); ++i) {
        if constexpr (Once) write_word_once(reinterpret_cast<Part*>(to) + i, parts[i]);
        else write_word(reinterpret_cast<Part*>(to) + i, parts[i]);
    }
}

template <class Value, class Exchange>
HF_DEVICE Value exchange_words(Value value, Exchange exchange) {
    struct Words { u32 at[sizeof(Value) / 4]; } words = bit_cast<Words>(value);
    HF_UNROLL for (int i = 0; i < int(sizeof(Value) / 4); ++i) words.at[i] = exchange(words.at[i]);
    return bit_cast<Value>(words);
}

// Another lane's value, of any type made of 32-bit words. All of a wave's lanes must take part.
template <class Value>
HF_DEVICE Value shuffle(Value value, int from_lane) {
    return exchange_words(value, [=](u32 word) { return shuffle_word(word, from_lane); });
}

template <class Value>
HF_DEVICE Value shuffle_xor(Value value, int mask) {
    return exchange_words(value, [=](u32 word) { return shuffle_xor_word(word, mask); });
}

// The sum over each group of `Lanes` neighbouring lanes, in all of them.
template <int Lanes = HF_WAVE, class Number>
HF_DEVICE Number wave_sum(Number value) {
    HF_UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

// Whether any of a wave's lanes gives true. All of them must take part.
HF_DEVICE bool any_lane(bool value) {
#if HF_NVIDIA
    return __any_sync(~0u, value);
#elif HF_AMD
    return __any(value);
#else
    return wave_sum(int(value)) != 0;
#endif
}

// Division of 0 <= n < 2^31 by a run-time number without a divide. `divisor` in solvers/plan.py gives the fields.
struct Divisor {
    int value, multiplier, shift;
    HF_DEVICE constexpr operator int() const { return value; }
    HF_DEVICE int divide(int n) const { return (multiply_high(n, multiplier) + n) >> shift; }
};

}  // namespace hf
