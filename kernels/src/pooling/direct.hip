// Pooling straight from its definition, for any strides. The backward gathers, so its sums have a fixed order.
//
// A thread makes VECTOR neighbouring channels of one place, or RUN elements that follow each other in a packed target.
// Threads follow the target's memory order, which CHANNELS_LAST gives. With SHAPE the shape is compiled in.
#include "operation.h"

using Int = OFFSET;

#ifdef SHAPE
constexpr bool is_static = true;
#else
constexpr bool is_static = false;
#endif

struct Count {
    Int value, multiplier, shift;
    HF_DEVICE constexpr operator Int() const { return value; }

    HF_DEVICE Int divide(Int n) const {
        if constexpr (sizeof(Int) == 8) return hf::u64(n) / hf::u64(value);
        else if constexpr (is_static) return hf::u32(n) / hf::u32(value);
        else return hf::Divisor{int(value), int(multiplier), int(shift)}.divide(n);
    }

    // Takes the fastest coordinate off a flat position.
    HF_DEVICE Int peel(Int& flat) const {
        const Int whole = flat;
        flat = divide(whole);
        return whole - flat * value;
    }
};

struct Range { Int begin, end; };
struct Place { Int n, c, d, h, w; };

HF_DEVICE Int offset(const Place& at, const Place& strides) {
    return at.n * strides.n + at.c * strides.c + at.d * strides.d + at.h * strides.h + at.w * strides.w;
}

// An ADAPTIVE pooling has no stride, and that field then divides by the count of outputs.
struct Axis {
    Int size, outputs, window, pad;
    Count stride, targets;

    HF_DEVICE Int start(Int output) const { return output * stride - pad; }

    HF_DEVICE Range inside(Int output) const {
        if (ADAPTIVE) return {stride.divide(output * size), stride.divide((output + 1) * size + outputs - 1)};
        if (is_static && pad == 0 && start(outputs - 1) + window <= size) return {start(output), start(output) + window};
        return {hf::max(start(output), Int(0)), hf::min(start(output) + window, size)};
    }

    HF_DEVICE float divisor(Int output) const {
        if (COUNTS_PADS_ONLY) return float(hf::min(size + pad - start(output), window));
        return float(COUNTS_PADDING ? window : inside(output).end - inside(output).begin);
    }

    // The outputs whose windows hold an input.
    HF_DEVICE Range covering(Int input) const {
        if (ADAPTIVE) return {targets.divide(input * outputs), targets.divide((input + 1) * outputs + size - 1)};
        if (is_static && outputs == 1 && window - pad >= size) return {0, 1};
        const Int before = input + pad - window;
        return {before < 0 ? 0 : stride.divide(before) + 1, hf::min(stride.divide(input + pad) + 1, outputs)};
    }

    // One more digit of the index that names an input in an output's window.
    HF_DEVICE Int index(Int so_far, Int input, Int output) const {
        return IMAGE_INDICES ? so_far * size + input : so_far * window + input - start(output);
    }
};

struct Shape {
    Int items;
    Count channel_vectors;
    Axis d, h, w;
    Place source, target, indices;

    HF_DEVICE Place locate(Int item) const {
        Place at;
        if (CHANNELS_LAST) at.c = channel_vectors.peel(item) * VECTOR;
        at.w = w.targets.peel(item);
        at.h = h.targets.peel(item);
        at.d = d.targets.peel(item);
        if (!CHANNELS_LAST) at.c = channel_vectors.peel(item) * VECTOR;
        at.n = item;
        return at;
    }

    HF_DEVICE Int index(const Place& input, const Place& output) const {
        return w.index(h.index(d.index(0, input.d, output.d), input.h, output.h), input.w, output.w);
    }

    HF_DEVICE float weight(const Place& output) const {
        return 1.0f / (d.divisor(output.d) * h.divisor(output.h) * w.divisor(output.w));
    }
};

HF_DEVICE void pool_window(const Shape& shape, const Place& output, const T* x, float* values, INDEX* winners) {
    const Range d = shape.d.inside(output.d), h = shape.h.inside(output.h), w = shape.w.inside(output.w);
    Place input{output.n, output.c, d.begin, h.begin, w.begin};
    Partial<Int> best[VECTOR];
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) best[i] = {neutral(), shape.index(input, output)};
    float lost[VECTOR] = {};
    for (input.d = d.begin; input.d < d.end; ++input.d)
        for (input.h = h.begin; input.h < h.end; ++input.h)
            for (input.w = w.begin; input.w < w.end; ++input.w) {
                const auto taps = hf::convert<float>(hf::load<VECTOR>(x + offset(input, shape.source)));
                HF_UNROLL for (int i = 0; i < VECTOR; ++i) {
                    if constexpr (!IS_MAX && LONG_SUMS) {
                        // Kahan's summation, which must not carry an infinity's NaN along.
                        const float term = taps[i] - lost[i], sum = best[i].value + term;
                        lost[i] = fabsf(sum) < hf::infinity() ? (sum - best[i].value) - term : 0.0f;
                        best[i].value = sum;
                    } else {
                        best[i].append(taps[i], shape.index(input, output));
                    }
                }
            }
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) {
        values[i] = IS_MAX ? best[i].value : best[i].value * shape.weight(output);
        winners[i] = INDEX(best[i].place);
    }
}

HF_DEVICE void gather_gradient(const Shape& shape, const Place& input, const T* dy, const INDEX* indices, float* sums) {
    const Range d = shape.d.covering(input.d), h = shape.h.covering(input.h), w = shape.w.covering(input.w);
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) sums[i] = 0.0f;
    Place output = input;
    for (output.d = d.begin; output.d < d.end; ++output.d)
        for (output.h = h.begin; output.h < h.end; ++output.h)
            for (output.w = w.begin; output.w < w.end; ++output.w) {
                const auto terms = hf::convert<float>(hf::load<VECTOR>(dy + offset(output, shape.source)));
                if constexpr (IS_MAX) {
                    const auto winners = hf::load<VECTOR>(indices + offset(output, shape.indices));
                    HF_UNROLL for (int i = 0; i < VECTOR; ++i)
                        if (Int(winners[i]) == shape.index(input, output)) sums[i] += terms[i];
                } else {
                    HF_UNROLL for (int i = 0; i < VECTOR; ++i) sums[i] += terms[i] * shape.weight(output);
                }
            }
}

#ifdef SHAPE
HF_KERNEL(pool_direct, THREADS, POOL_TENSORS) {
    constexpr Shape shape{SHAPE};
#else
HF_KERNEL(pool_direct, THREADS, POOL_TENSORS, const Shape shape) {
#endif
    const hf::i64 threads = hf::i64(gridDim.x) * THREADS;
    for (hf::i64 thread = hf::i64(blockIdx.x) * THREADS + threadIdx.x; thread * RUN < shape.items; thread += threads) {
        const Int first = Int(thread) * RUN;
        Vec<float, RUN * VECTOR> values;
        Vec<INDEX, RUN * VECTOR> winners;
        HF_UNROLL for (int i = 0; i < RUN; ++i) {
            const Place at = shape.locate(first + i);
            if constexpr (BACKWARD) gather_gradient(shape, at, source, indices, &values[i * VECTOR]);
            else pool_window(shape, at, source, &values[i * VECTOR], &winners[i * VECTOR]);
        }
        const Place at = shape.locate(first);
        hf::store(target + (RUN > 1 ? first : offset(at, shape.target)), hf::convert<T>(values));
        if constexpr (saves_indices) hf::store(indices + (RUN > 1 ? first : offset(at, shape.indices)), winners);
    }
}
