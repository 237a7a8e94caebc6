// Reads of a tensor that are skipped for some lanes, such as those of a convolution's padding.
//
// `readable<Buffered>(tensor)` gives something like a pointer, to which offsets are added and which `read_if` takes.
// With `Buffered`, it is AMD's buffer descriptor and a 32-bit offset. The hardware gives zeros for an offset out of
// range, so a skipped read needs no branch. That needs HF_HAS_BUFFER_LOAD, a tensor of under 2 GiB, and an address
// `tensor` that is the same in all lanes.
namespace hf {

// A value that is the same in all of a wave's lanes. AMD's scalar unit then does the arithmetic that follows from it.
HF_DEVICE int uniform(int value) {
#if HF_AMD
    return __builtin_amdgcn_readfirstlane(value);
#else
    return value;
#endif
}

template <class Elem, class Offset>
HF_DEVICE const Elem* plus_shared(const Elem* from, Offset elements) { return from + elements; }

// The word at `from + shared`, or zeros with no access. `shared` is the same in all lanes, and is not negative.
template <class Part, class Elem, class Offset = int>
HF_DEVICE Part read_if(bool wanted, const Elem* from, Offset shared = 0) {
    Part part{};
    if (wanted) part = read_word(reinterpret_cast<const Part*>(from + shared));
    return part;
}

#if HF_HAS_BUFFER_LOAD
constexpr u32 buffer_bytes = 0x7ffffffe, outside_buffer = 0x80000000;

template <class Elem>
struct BufferPointer {
    const Elem* tensor;
    u32 bytes, shared_bytes;

    HF_DEVICE BufferPointer operator+(int elements) const { return {tensor, bytes + u32(elements) * u32(sizeof(Elem)), shared_bytes}; }
};

// Adds elements that are the same in all lanes, at no cost on the vector unit. Neither they nor the rest may be negative.
template <class Elem>
HF_DEVICE BufferPointer<Elem> plus_shared(BufferPointer<Elem> from, int elements) {
    return {from.tensor, from.bytes, from.shared_bytes + u32(elements) * u32(sizeof(Elem))};
}

#if HF_AMD
// By their names in LLVM, since compilers before ROCm 6.4 have no builtins for them.
__device__ u16 buffer_read_2(Quad, u32, u32, u32) __asm("llvm.amdgcn.raw.buffer.load.i16");
__device__ u32 buffer_read_4(Quad, u32, u32, u32) __asm("llvm.amdgcn.raw.buffer.load.i32");
__device__ Pair buffer_read_8(Quad, u32, u32, u32) __asm("llvm.amdgcn.raw.buffer.load.v2i32");
__device__ Quad buffer_read_16(Quad, u32, u32, u32) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

HF_DEVICE Quad describe_buffer(const void* tensor) {
    // The last word asks for 32-bit data and, on RDNA, for the check of a buffer that has no records.
#if defined(__GFX9__)
    constexpr u32 format = 0x00020000;
#elif defined(__GFX10__)
    constexpr u32 format = 0x31014000;
#else
    constexpr u32 format = 0x31004000;
#endif
    const u64 address = reinterpret_cast<u64>(tensor);
    return {u32(address), u32(address >> 32) & 0xffff, buffer_bytes, format};
}

template <class Part>
HF_DEVICE Part read_buffer(const void* tensor, u32 own_bytes, u32 shared_bytes) {
    const Quad descriptor = describe_buffer(tensor);
    if constexpr (sizeof(Part) == 2) return buffer_read_2(descriptor, own_bytes, shared_bytes, 0);
    else if constexpr (sizeof(Part) == 4) return buffer_read_4(descriptor, own_bytes, shared_bytes, 0);
    else if constexpr (sizeof(Part) == 8) return buffer_read_8(descriptor, own_bytes, shared_bytes, 0);
    else return buffer_read_16(descriptor, own_bytes, shared_bytes, 0);
}
#else
template <class Part>
inline Part read_buffer(const void* tensor, u32 own_bytes, u32 shared_bytes) {
    if (own_bytes >= buffer_bytes) return {};
    return read_word(reinterpret_cast<const Part*>(static_cast<const u8*>(tensor) + own_bytes + shared_bytes));
}
#endif

template <class Part, class Elem>
HF_DEVICE Part read_if(bool wanted, BufferPointer<Elem> from, int shared = 0) {
    return read_buffer<Part>(from.tensor, wanted ? from.bytes : outside_buffer, plus_shared(from, shared).shared_bytes);
}

template <int Count, class Elem>
HF_DEVICE Vec<Elem, Count> load_if(bool wanted, BufferPointer<Elem> from) {
    return bit_cast<Vec<Elem, Count>>(read_if<Word<sizeof(Elem) * Count>>(wanted, from));
}
#else
template <class Elem> struct BufferPointer;
#endif

// `read_if` for 2 to 16 bytes of a tensor that the kernel does not write, in registers of their own.
// NVIDIA's compiler would branch around such a read, and use the value there, which waits for one load at a time.
template <int Bytes, class Source, class Offset = int>
HF_DEVICE Word<max(Bytes, 4)> hold_if(bool wanted, Source from, Offset shared = 0) {
#if HF_NVIDIA
#define HF_HOLD(type, names, ...)                                                                             \
    asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, " names ", 0; @wanted ld.global.nc." type "; }" \
                 : __VA_ARGS__ : "l"(from + shared), "r"(u32(wanted)))
    Vec<u32, ceil_div(Bytes, 4)> held{};
    if constexpr (Bytes == 2) HF_HOLD("u16 %0, [%1]", "%2", "+r"(held[0]));
    if constexpr (Bytes == 4) HF_HOLD("u32 %0, [%1]", "%2", "+r"(held[0]));
    if constexpr (Bytes == 8) HF_HOLD("v2.u32 {%0, %1}, [%2]", "%3", "+r"(held[0]), "+r"(held[1]));
    if constexpr (Bytes == 16) HF_HOLD("v4.u32 {%0, %1, %2, %3}, [%4]", "%5", "+r"(held[0]), "+r"(held[1]), "+r"(held[2]), "+r"(held[3]));
    return bit_cast<Word<max(Bytes, 4)>>(held);
#else
    return read_if<Word<Bytes>>(wanted, from, shared);
#endif
}

// `from + own`, in one instruction. NVIDIA's compiler would regroup a chain of such sums, at four for each address.
template <class Source, class Offset>
HF_DEVICE Source plus_own(Source from, Offset own) {
#if HF_NVIDIA
    if constexpr (same<Offset, int>) {
        asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(own), "n"(sizeof *from));
        return from;
    }
#endif
    return from + own;
}

template <class Elem, bool Buffered> using Readable = Either<Buffered, BufferPointer<Elem>, const Elem*>;

template <bool Buffered, class Elem>
HF_DEVICE Readable<Elem, Buffered> readable(const Elem* tensor) { return Readable<Elem, Buffered>{tensor}; }

}  // namespace hf
