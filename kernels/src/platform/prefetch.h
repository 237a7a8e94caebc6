// Asks for the cache line at an address in global memory, without waiting for it. Only NVIDIA has such a request.
namespace hf {

HF_DEVICE void prefetch(const void* at) {
#if HF_NVIDIA
    asm volatile("prefetch.global.L2 [%0];" :: "l"(at));
#endif
}

}  // namespace hf
