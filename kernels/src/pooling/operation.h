// What the pooling kernels share. Each reads a source and writes a target: x and y, or dy and dx when BACKWARD.
//
// T is the element type and INDEX the type of the indices. IS_MAX chooses the maximum; an average divides by the whole
// window if COUNTS_PADDING, and by its part within the padded image if COUNTS_PADS_ONLY. HAS_INDICES says whether there
// are any, and IMAGE_INDICES of which kind.
#include "platform/extrema.h"

using hf::Vec;

constexpr bool saves_indices = HAS_INDICES && !BACKWARD;
constexpr bool reads_indices = HAS_INDICES && BACKWARD;
constexpr int chunk = 16 / sizeof(T);

#define POOL_TENSORS const T* __restrict__ source, T* __restrict__ target, INDEX* __restrict__ indices

// What a source element outside the image counts as.
HF_DEVICE float neutral() { return IS_MAX && !BACKWARD ? -hf::infinity() : 0.0f; }
HF_DEVICE T neutral_element() {
    if constexpr (!IS_MAX || BACKWARD) return T{};
    else if constexpr (hf::is_half<T>) return hf::bit_cast<T>(hf::Word<sizeof(T)>(hf::same<T, hf::f16> ? 0xfc00 : 0xff80));
    else return hf::convert<T>(neutral());
}

// A forward result so far. `place` grows with the winner's row-major position in the window.
template <class Place>
struct Partial {
    float value;
    Place place;

    // Takes in elements that all come after those so far. The first maximum wins, or the last NaN, as in PyTorch.
    HF_DEVICE void append(float later, Place at) {
        if constexpr (!IS_MAX) {
            value += later;
        } else if constexpr (!saves_indices) {
            value = hf::max_or_nan(value, later);
        } else {
            const bool wins = (later > value) | (later != later);
            value = wins ? later : value;
            place = wins ? at : place;
        }
    }

    // Takes in elements from anywhere in the window.
    HF_DEVICE void merge(Partial other) {
        if (saves_indices && other.place < place) {
            other.append(value, place);
            *this = other;
        } else {
            append(other.value, other.place);
        }
    }
};

// `Count` elements, or `fill` with no access unless `wanted`. Choosing between words keeps 16-bit pairs packed.
template <int Count, bool Once = false, class Elem>
HF_DEVICE Vec<Elem, Count> load_or(bool wanted, const Elem* from, Elem fill) {
    using Part = hf::Word<sizeof(Elem) * Count>;
    constexpr int parts = sizeof(Elem) * Count / sizeof(Part);
    Vec<Elem, Count> filled;
    HF_UNROLL for (int i = 0; i < Count; ++i) filled[i] = fill;
    auto words = hf::bit_cast<Vec<Part, parts>>(filled);
    if (wanted) words = hf::load<parts, Once>(reinterpret_cast<const Part*>(from));
    return hf::bit_cast<Vec<Elem, Count>>(words);
}

// The aligned chunk at `at` of a tensor of `Total` elements, whose last chunk may be cut short.
template <hf::i64 Total, bool Once, class Elem, class Offset>
HF_DEVICE Vec<Elem, chunk> load_chunk(bool wanted, const Elem* tensor, Offset at, Elem fill) {
    constexpr int rest = Total % chunk;
    const bool cut = rest && at == Total - rest;
    Vec<Elem, chunk> values = load_or<chunk, Once>(wanted && !cut, tensor + at, fill);
    if (wanted && cut) {
        HF_UNROLL for (int i = 0; i < rest; ++i) values[i] = tensor[at + i];
    }
    return values;
}
