// The element types. They have names of their own because the run-time compilers disagree on the standard ones.
namespace hf {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// The 16-bit floats are storage only: arithmetic goes through convert<float>.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// N elements that move together. Its address must be a multiple of its size, or of 16 if that is less.
template <class Elem, int Count>
struct alignas(sizeof(Elem) * Count < 16 ? sizeof(Elem) * Count : 16) Vec {
    Elem at[Count];
    HF_DEVICE Elem& operator[](int i) { return at[i]; }
    HF_DEVICE const Elem& operator[](int i) const { return at[i]; }
};

template <class Left, class Right> constexpr bool same = false;
template <class Both> constexpr bool same<Both, Both> = true;

template <bool First, class Left, class Right> struct Choice { using Type = Left; };
template <class Left, class Right> struct Choice<false, Left, Right> { using Type = Right; };
template <bool First, class Left, class Right> using Either = typename Choice<First, Left, Right>::Type;

template <class To, class From>
HF_DEVICE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
    To to;
    HF_MEMCPY(&to, &from, sizeof(To));
    return to;
}

}  // namespace hf
