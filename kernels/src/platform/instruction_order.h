// Keeps AMD's compiler from moving any instruction across a point. Left alone, it does the LDS reads of all unrolled
// steps first, and spills, or puts a read just before its use. Elsewhere this does nothing.
namespace hf {

HF_DEVICE void keep_order() {
#if HF_AMD
    __builtin_amdgcn_sched_barrier(0);
#endif
}

// The same value, from which AMD's compiler can compute nothing ahead of this point, such as before a loop.
HF_DEVICE unsigned opaque(unsigned value) {
#if HF_AMD
    asm volatile("" : "+v"(value));
#endif
    return value;
}

// The same value, which NVIDIA's compiler must keep in a register. It would else compute it again in each pass of a loop.
HF_DEVICE int kept(int value) {
#if HF_NVIDIA
    asm volatile("" : "+r"(value));
#endif
    return value;
}

}  // namespace hf

// Follows the parameters of a large lambda. A GPU's compiler may else make a call of it, and keep its captures in scratch.
#if !HF_CPU
#define HF_INLINE __attribute__((always_inline))
#else
#define HF_INLINE
#endif
