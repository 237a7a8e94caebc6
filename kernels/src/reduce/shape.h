// How the reduction and norm kernels find their elements. solvers/common/shape.py writes these structs.
//
// INDEX is the type of every offset. With STATIC, a kernel's shape is the constant SHAPE and its argument is ignored.

using Index = INDEX;

#if STATIC
#define SHAPE_OF(Type, given) constexpr Type shape{SHAPE}
#else
#define SHAPE_OF(Type, given) const Type& shape = given
#endif

struct Length {
    Index value, multiplier, shift;

    HF_DEVICE Index divide(Index n) const {
        if constexpr (sizeof(Index) == 8) return hf::u64(n) / hf::u64(value);
        else if (STATIC && multiplier == 1) return hf::u32(n) >> shift;
        else return hf::Divisor{int(value), int(multiplier), int(shift)}.divide(n);
    }

    HF_DEVICE Index remainder(Index n) const { return n - divide(n) * value; }
};

template <int Count>
struct Offsets {
    Index in[Count];
};

// Up to `Most` axes, the fastest first, each with a stride in `Count` tensors.
template <int Most, int Count>
struct Axes {
    Index rank;
    struct { Length length; Index strides[Count]; } axes[Most];

    // The offsets of the position that has this flat number.
    HF_DEVICE Offsets<Count> locate(Index flat) const {
        Offsets<Count> at{};
        HF_UNROLL for (int a = 0; a < Most; ++a) {
            const bool last = a + 1 == Most || a + 1 == rank;
            const Index rest = last ? 0 : axes[a].length.divide(flat);
            HF_UNROLL for (int t = 0; t < Count; ++t)
                at.in[t] += (flat - rest * axes[a].length.value) * axes[a].strides[t];
            if (last) break;
            flat = rest;
        }
        return at;
    }
};

// Blocks are counted along x and then z, since one dimension cannot hold them all. y counts the slices of a split.
HF_DEVICE Index block_number() { return Index(blockIdx.z) * gridDim.x + blockIdx.x; }
HF_DEVICE int block_threads() { return STATIC ? THREADS : blockDim.x; }

// `Count` elements as they were loaded. They stay whole words until used, so that a load waits for no other.
template <class Elem, int Count>
struct Loaded {
    using Word = hf::Word<sizeof(Elem) * Count>;
    Word word;

    template <bool Once>
    HF_DEVICE void load_if(bool wanted, const Elem* from) {
        word = Word{};
        if (wanted) word = hf::load<1, Once>(reinterpret_cast<const Word*>(from))[0];
    }

    HF_DEVICE void hold(const hf::Vec<Elem, Count>& values) { word = hf::bit_cast<Word>(values); }

    template <class To>
    HF_DEVICE hf::Vec<To, Count> as() const { return hf::convert<To>(hf::bit_cast<hf::Vec<Elem, Count>>(word)); }
};

// One aligned vector of a row that may start and end anywhere. Its elements from `low` to below `high` are the row's.
// An aligned vector that holds one of a tensor's elements lies in the same page, so all of it can be read.
template <int Count>
struct Window {
    Index offset;
    int low, high;

    HF_DEVICE static Window of_row(Index start, Index length, Index vector, bool ragged) {
        if (STATIC && !ragged) return {start + vector * Count, 0, Count};
        const Index offset = (start & ~Index(Count - 1)) + vector * Count;
        return {offset, int(hf::max<Index>(start - offset, 0)), int(hf::min<Index>(start + length - offset, Count))};
    }

    HF_DEVICE bool any() const { return high > 0; }
    HF_DEVICE bool full() const { return low == 0 && high == Count; }
    HF_DEVICE bool has(int element) const { return element >= low && element < high; }
};
