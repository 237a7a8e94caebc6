// Cheaper ways to address LDS and to wait for it, for the main loops of kernels that share nothing else between waves.
namespace hf {

// A kernel that uses `sole_lds` calls this once. Unless it sees a use of the dynamic LDS, AMD's compiler takes LDS for
// free, and may put a thread's own variables at address 0.
HF_DEVICE void claim_lds() {
#if HF_AMD
    asm volatile("" :: "s"((__attribute__((address_space(3))) void*)lds_base()));
#endif
}

// `lds`, for a kernel that has no __shared__ variable. Its dynamic LDS then starts at address 0, which AMD's compiler
// learns too late: it would add that 0 to an address before each access.
template <class Elem>
HF_DEVICE Elem* sole_lds() {
#if HF_AMD
    u32 start = 0;  // a constant would be the null pointer, whose address is another
    return (Elem*)reinterpret_cast<__attribute__((address_space(3))) Elem*>(start);
#else
    return lds<Elem>();
#endif
}

// The block's barrier, for waves that reach it from different branches. It orders accesses to LDS, and no others.
//
// On RDNA 3 and 4, ROCm 6 would wait for every load and store before the builtin, which LLVM 22 no longer does. The
// other targets keep the builtin, since gfx908 needs those waits.
HF_DEVICE void sync_roles() {
#if HF_AMD && defined(__GFX12__)
    asm volatile("s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1" ::: "memory");
#elif HF_AMD && defined(__GFX11__)
    asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory");
#elif HF_AMD
    asm volatile("" ::: "memory");
    __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0), with the other counters at their largest
    __builtin_amdgcn_s_barrier();
    asm volatile("" ::: "memory");
#elif HF_NVIDIA
    asm volatile("barrier.sync 0;" ::: "memory");
#else
    __syncthreads();
#endif
}

// A barrier for accesses to LDS. On RDNA, where a block can span two compute units, __syncthreads also waits for global
// memory and empties the first-level cache.
HF_DEVICE void sync_lds() {
    if constexpr (HF_AMD && HF_WAVE == 32) sync_roles();
    else __syncthreads();
}

}  // namespace hf
