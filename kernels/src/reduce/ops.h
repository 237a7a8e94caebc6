// The operations, as a State that elements are lifted into, that merges, and that ends as a result.
//
// X, Y and ACC are the types of the input, the output and the accumulator. OP is the operation's number in MIOpen.
// INDICES and PROPAGATE_NAN apply to min, max and amax.

using Acc = ACC;
enum class Op { add, mul, min, max, amax, mean, norm1, norm2 };
constexpr Op op = Op(OP);
constexpr bool selects = op == Op::min || op == Op::max || op == Op::amax;

HF_DEVICE float magnitude(float value) { return fabsf(value); }
HF_DEVICE double magnitude(double value) { return fabs(value); }
HF_DEVICE float larger_number(float a, float b) { return fmaxf(a, b); }
HF_DEVICE double larger_number(double a, double b) { return fmax(a, b); }
HF_DEVICE float root(float value) { return sqrtf(value); }
HF_DEVICE double root(double value) { return sqrt(value); }

// A minimum is the maximum of the negated values.
struct State {
    Acc value;
#if INDICES
    hf::u32 index;
#endif
};

HF_DEVICE State state_of(Acc value, hf::u32 index) {
#if INDICES
    return {value, index};
#else
    return {value};
#endif
}

// Where NaNs are passed over they rank below everything, and so make the identity.
HF_DEVICE State identity() {
    const float lowest = PROPAGATE_NAN ? -hf::infinity() : hf::bit_cast<float>(0x7fc00000u);
    return state_of(selects ? lowest : op == Op::mul ? 1.0f : 0.0f, 0x7fffffff);
}

HF_DEVICE State lift(Acc value, Index index) {
    if constexpr (op == Op::min) value = -value;
    if constexpr (op == Op::amax || op == Op::norm1) value = magnitude(value);
    if constexpr (op == Op::norm2) value *= value;
    return state_of(value, index);
}

// A partial result whose index counts from `first`.
HF_DEVICE State lift(State partial, Index first) {
#if INDICES
    partial.index += first;
#endif
    return partial;
}

HF_DEVICE bool beats(Acc a, Acc b) { return !(a <= b) & (PROPAGATE_NAN ? b == b : a == a); }

// Merges two states of which `a` is known to come first.
HF_DEVICE State merge_ordered(State a, State b) {
    if constexpr (op == Op::mul) a.value *= b.value;
    else if constexpr (!selects) a.value += b.value;
    else if constexpr (!INDICES && !PROPAGATE_NAN) a.value = larger_number(a.value, b.value);
    else if (beats(b.value, a.value)) a = b;
    return a;
}

HF_DEVICE State merge(State a, State b) {
#if INDICES
    if (beats(b.value, a.value) | (!beats(a.value, b.value) & (b.index < a.index))) a = b;
    return a;
#else
    return merge_ordered(a, b);
#endif
}

// Where results go: to y, or in a split to one row of partial results per slice.
struct Sink {
    Y* y;
    int* indices;
    State* partials;
    Acc alpha, beta;
    Index count;

    HF_DEVICE void put(State state, Index output, Index outputs, Index offset) const {
        if (gridDim.y > 1) {
            partials[blockIdx.y * outputs + output] = state;
            return;
        }
        Acc result = state.value;
        if constexpr (op == Op::min) result = -result;
        if constexpr (op == Op::mean) result /= Acc(count);
        if constexpr (op == Op::norm2) result = root(result);
        result *= alpha;
        if (beta != 0) result += beta * hf::convert<Acc>(y[offset]);
        y[offset] = hf::convert<Y>(result);
#if INDICES
        indices[offset] = state.index;
#endif
    }
};
