// CDNA's loads that go straight to LDS and take no registers: 4 bytes for each lane, or on gfx950 also 16.
//
// All of a wave's lanes take part. Their pieces land side by side from `to` on, which must be the same in all of them. A
// piece that is not `wanted` lands as zeros. wait_direct_copies<Pending>() waits for all but so many of the last copies.
//
// AMD's compiler makes every read of LDS wait for all of a wave's copies, so they only suit waves that do not read it.
#include "async_copy.h"

namespace hf {

#if HF_AMD && HF_HAS_DIRECT_LOAD
using LdsBytes = __attribute__((address_space(3))) void*;
__device__ void buffer_to_lds(Quad, LdsBytes, u32, u32, u32, u32, u32) __asm("llvm.amdgcn.raw.buffer.load.lds");

template <int Bytes, class Elem>
HF_DEVICE void copy_direct(Elem* to, BufferPointer<Elem> from, bool wanted) {
    buffer_to_lds(describe_buffer(from.tensor), (LdsBytes)to, Bytes, wanted ? from.bytes : outside_buffer, from.shared_bytes, 0, 0);
}

template <int Pending>
HF_DEVICE void wait_direct_copies() { asm volatile("s_waitcnt vmcnt(%0)" :: "n"(min(Pending, 63)) : "memory"); }

#elif HF_HAS_DIRECT_LOAD
template <int Bytes, class Elem>
inline void copy_direct(Elem* to, BufferPointer<Elem> from, bool wanted) {
    fibers::wave_collective(to, [](void** lanes) {
        for (int i = 0; i < HF_WAVE; ++i)
            if (lanes[i] != lanes[0]) fibers::fail("the lanes of a direct copy name different places");
    });
    const u8* source = reinterpret_cast<const u8*>(from.tensor) + from.bytes + from.shared_bytes;
    own_copies().start<Bytes>(reinterpret_cast<u8*>(to) + lane() * Bytes, source, wanted);
    ++own_copies().batches;
}

template <int Pending>
inline void wait_direct_copies() { own_copies().wait(Pending); }

#else
template <int Bytes, class Elem, class Source> HF_DEVICE void copy_direct(Elem*, Source, bool) {}
template <int Pending> HF_DEVICE void wait_direct_copies() {}
#endif

}  // namespace hf
