// Cheaper ways to address LDS and to wait for it, for the main loops of kernels that share nothing else between waves.
namespace hf {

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

// A barrier that orders the block's accesses to LDS, and no others. On RDNA, where a block can span two compute units,
// __syncthreads also waits for global memory and empties the first-level cache.
HF_DEVICE void sync_lds() {
#if HF_AMD && HF_WAVE == 32
#ifdef __GFX12__
    asm volatile("s_wait_dscnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
    __builtin_amdgcn_s_barrier();
    asm volatile("" ::: "memory");
#else
    __syncthreads();
#endif
}

}  // namespace hf
