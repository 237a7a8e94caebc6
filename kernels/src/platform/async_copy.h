// Copies from global memory to LDS that overlap with computing.
//
// A thread calls `start` on each copy, `commit_copies` to close a batch, and `finish` on each copy as late as it can.
// The data is in LDS after `finish` and a `wait_copies` that covers its batch; other threads see it after a barrier.
// Where the hardware has no such copy, the data waits in registers between `start` and `finish`.
// A source is a pointer, or what `readable` gives.
#include "buffer.h"

namespace hf {

#if HF_CPU
// On the cpu, a copy spoils its destination at once and lands only when waited for. Those are the two extremes that a
// GPU allows, so a missing wait or barrier gives a wrong result.
struct CopyQueue {
    static constexpr unsigned size = 512;
    struct { void* to; const void* from; int bytes; unsigned batch; } copies[size];
    unsigned started, landed, batches;

    template <int Bytes>
    void start(void* to, const void* from, bool wanted) {
        if (started - landed == size) fibers::fail("too many copies in flight");
        check_aligned(to, Bytes);
        if (wanted) check_aligned(from, Bytes);
        __builtin_memset(to, 0xff, Bytes);
        copies[started++ % size] = {to, wanted ? from : nullptr, Bytes, batches};
    }

    void wait(unsigned pending) {
        for (; landed != started && batches - copies[landed % size].batch > pending; ++landed) {
            const auto& copy = copies[landed % size];
            if (copy.from) __builtin_memcpy(copy.to, copy.from, copy.bytes);
            else __builtin_memset(copy.to, 0, copy.bytes);
        }
    }
};

static inline CopyQueue& own_copies() {
    static CopyQueue queues[fibers::most_threads];
    return queues[fibers::current];
}
#endif

#if HF_HAS_ASYNC_COPY && HF_NVIDIA
constexpr bool has_async_copy = true;

HF_DEVICE u32 lds_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

// A miss fetches the whole line, whose rest is mostly the next stage's.
template <int Bytes>
HF_DEVICE void copy_async(void* to, const void* from, bool wanted) {
    if constexpr (Bytes == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :: "r"(lds_address(to)), "l"(from), "r"(wanted ? 16 : 0));
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                     :: "r"(lds_address(to)), "l"(from), "n"(Bytes), "r"(wanted ? Bytes : 0));
}

HF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most `Pending` of this thread's batches are in flight.
template <int Pending>
HF_DEVICE void wait_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // wgmma reads LDS by another path
#endif
}

#elif HF_HAS_ASYNC_COPY
constexpr bool has_async_copy = true;
template <int Bytes> inline void copy_async(void* to, const void* from, bool wanted) { own_copies().start<Bytes>(to, from, wanted); }
inline void commit_copies() { ++own_copies().batches; }
template <int Pending> inline void wait_copies() { own_copies().wait(Pending); }

#else
constexpr bool has_async_copy = false;
template <int Bytes> HF_DEVICE void copy_async(void*, const void*, bool) {}
HF_DEVICE void commit_copies() {}
template <int Pending> HF_DEVICE void wait_copies() {}
#endif

// Makes a load be waited for here by all lanes. AMD's compiler would else move it down into a branch that stores it.
template <class Part>
HF_DEVICE void await(const Part& loaded) {
#if HF_AMD
    asm volatile("" :: "v"(loaded));
#endif
}

// The low or the high half of each of two words, as one word.
HF_DEVICE u32 pair_halves(u32 first, u32 second, bool first_high, bool second_high) {
#if HF_AMD
    return __builtin_amdgcn_perm(second, first, (first_high ? 0x0302 : 0x0100) | (second_high ? 0x07060000 : 0x05040000));
#elif HF_NVIDIA
    return __byte_perm(first, second, (first_high ? 0x32 : 0x10) | (second_high ? 0x7600 : 0x5400));
#else
    return (first >> 16 * first_high & 0xffff) | second >> 16 * second_high << 16;
#endif
}

HF_DEVICE u32 pair_halves(u32 first, u32 second, bool high) { return pair_halves(first, second, high, high); }

// One copy of `Count` elements, 16 bytes at most. One that is not `wanted` reads nothing and writes zeros.
// One that is `Held` waits in registers on every target, where its `values` can be read.
template <class Elem, int Count, bool Held = false>
struct Copy {
    static constexpr bool async = has_async_copy && !Held && sizeof(Elem) * Count >= 4;
    using Part = Word<sizeof(Elem) * Count>;
    Part held;

    template <class Source>
    HF_DEVICE void start(Elem* to, Source from, bool wanted) {
        if constexpr (async) copy_async<sizeof(Elem) * Count>(to, from, wanted);
        else if constexpr (Held) held = hold_if<sizeof(Part)>(wanted, from);
        else held = read_if<Part>(wanted, from);
    }

    HF_DEVICE Vec<Elem, Count> values() const { return bit_cast<Vec<Elem, Count>>(held); }

    // For a copy that all lanes start and only some finish: all call this first.
    HF_DEVICE void arrive() const { await(held); }

    HF_DEVICE void finish(Elem* to) const {
        if constexpr (!async) write_word(reinterpret_cast<Part*>(to), held);
    }

    // In place of `finish`, where 16-bit data waits in registers: one element of this copy and of another, as a word.
    HF_DEVICE u32 paired_with(const Copy& other, int element) const {
        using Words = Vec<u32, Count / 2>;
        return pair_halves(bit_cast<Words>(held)[element / 2], bit_cast<Words>(other.held)[element / 2], element % 2);
    }
};

// The same for elements that lie apart. Each waits in a register of its own: packing them would wait for the loads.
// With `Together`, that many neighbours are loaded as one, and count as one element.
template <class Elem, int Elements, int Together = 1>
struct Gather {
    static constexpr int Count = Elements / Together, bytes = Together * sizeof(Elem);
    u32 held[Count];

    // The element is at `from + shared`, as for `read_if`.
    template <class Source, class Offset>
    HF_DEVICE void start(int element, Source from, Offset shared, bool wanted) {
        held[element] = hold_if<bytes>(wanted, from, shared);
    }

    HF_DEVICE void arrive() const {
        HF_UNROLL for (int i = 0; i < Count; ++i) await(held[i]);
    }

    HF_DEVICE void finish(Elem* to) const { store(to, values()); }

    HF_DEVICE Vec<Elem, Elements> values() const {
        if constexpr (bytes == 4 || Count == 1) {
            Vec<Word<bytes>, Count> words;
            HF_UNROLL for (int i = 0; i < Count; ++i) words[i] = held[i];
            return bit_cast<Vec<Elem, Elements>>(words);
        } else {
            Vec<u32, Count / 2> pairs;
            HF_UNROLL for (int i = 0; i < Count / 2; ++i) pairs[i] = joined(held[2 * i], held[2 * i + 1]);
            return bit_cast<Vec<Elem, Elements>>(pairs);
        }
    }

    HF_DEVICE u32 paired_with(const Gather& other, int element) const { return joined(held[element], other.held[element]); }

    // AMD's compiler makes two instructions of the sum.
    static HF_DEVICE u32 joined(u32 low, u32 high) { return HF_AMD ? pair_halves(low, high, false) : low + (high << 16); }
};

// The same for `Rows` runs that overlap, at any alignment: element e of run r is `First + e * Step + r * Apart` elements
// after an aligned place. Their words are loaded once, in aligned pieces of a run's size, and then shifted.
template <class Elem, int Count, int Rows, int First, int Step, int Apart>
struct Shifted {
    static constexpr int per_word = 4 / sizeof(Elem), piece = Count / per_word;
    static constexpr int begin = First / per_word, end = (First + (Count - 1) * Step + (Rows - 1) * Apart) / per_word + 1;
    u32 held[end];

    // `from` is the first element of the first run. wanted(i) says whether to load the piece that starts i after it.
    template <class Source, class Wanted>
    HF_DEVICE void start(Source from, Wanted wanted) {
        HF_UNROLL for (int word = begin; word < end; ++word) {
            const int first = word / piece * piece;
            const bool is_wanted = wanted(first * per_word - First);
            if (first < begin || first + piece > end) {
                held[word] = hold_if<4>(is_wanted, from + -First, word * per_word);
            } else if (word == first) {
                const auto words = bit_cast<Vec<u32, piece>>(hold_if<4 * piece>(is_wanted, from + -First, word * per_word));
                HF_UNROLL for (int i = 0; i < piece; ++i) held[word + i] = words[i];
            }
        }
    }

    HF_DEVICE void arrive() const {
        HF_UNROLL for (int i = begin; i < end; ++i) await(held[i]);
    }

    HF_DEVICE void finish(Elem* to, int row) const {
        Vec<u32, piece> words;
        HF_UNROLL for (int i = 0; i < piece; ++i) {
            const int low = First + i * per_word * Step + row * Apart, high = low + Step;
            const bool is_word = per_word == 1 || (low % 2 == 0 && Step == 1);
            words[i] = is_word ? held[low / per_word] : pair_halves(held[low / 2], held[high / 2], low % 2, high % 2);
        }
        store(reinterpret_cast<u32*>(to), words);
    }
};

// Orders the LDS accesses of one wave's lanes, as __syncthreads does those of a block.
HF_DEVICE void sync_wave() {
#if HF_NVIDIA
    __syncwarp();
#elif HF_AMD
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
    fibers::wave_collective(nullptr, [](void**) {});
#endif
}

}  // namespace hf
