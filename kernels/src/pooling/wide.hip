// The forward for global and very large windows: SPLIT threads in each of PARTS blocks share one window.
//
// An item is VECTOR channels of one output. Threads run over LANES items first and then over the split, so that their
// loads are neighbours. With one element a pixel, a load is instead an aligned chunk of a row, masked at the window's
// edges. With several parts, `pool_wide` leaves partial results in the workspace and `pool_parts` joins them.
#include "axis.h"

using Best = Partial<int>;

constexpr bool along_rows = INNER == 1;
constexpr bool aligned = W::size % chunk == 0 && W::window % chunk == 0 && W::first % chunk == 0 &&
                         (W::outputs == 1 || W::step % chunk == 0);
constexpr int width = along_rows ? chunk : VECTOR;
constexpr int row_loads = along_rows ? (W::window + (aligned ? 1 : 2) * (chunk - 1)) / chunk : W::window;
constexpr int window_loads = D::window * H::window * row_loads;
constexpr int thread_loads = (window_loads + SPLIT * PARTS - 1) / (SPLIT * PARTS);
// Loads go in even batches of up to BATCH, all issued before the first is used.
constexpr int batches = (thread_loads + BATCH - 1) / BATCH, batch = (thread_loads + batches - 1) / batches;
constexpr Flat items = Flat(OUTER) * (target_image / VECTOR);

struct Output {
    int d, h, w;
    Offset origin;

    HF_DEVICE explicit Output(Flat item) {
        const int channel = peel<channel_vectors>(item) * VECTOR;
        w = peel<W::outputs>(item);
        h = peel<H::outputs>(item);
        d = peel<D::outputs>(item);
        origin = item * source_image + channel;
    }
};

// One access to a window: its elements from `begin` to `end` count, and element 0 is at `at`.
struct Piece {
    Vec<T, width> values;
    int at, begin, end;

    HF_DEVICE void load(const T* x, const Output& output, hf::u32 number) {
        bool wanted = number < window_loads;
        const int along = D::window * H::window == 1 ? number : peel<row_loads>(number);
        const int tap_h = D::window * H::window == 1 ? 0 : peel<H::window>(number);
        const int tap_d = D::window == 1 ? 0 : number;
        const int d = D::start(output.d) + tap_d, h = H::start(output.h) + tap_h, left = W::start(output.w);
        wanted &= (!D::clipped || hf::u32(d) < D::size) & (!H::clipped || hf::u32(h) < H::size);
        const Offset corner = output.origin + Offset((d * H::size + h) * W::size + left) * INNER;
#if INNER == 1
        const int tap = along * chunk - (aligned ? 0 : int(corner & (chunk - 1)));
        at = place(tap_d, tap_h, tap);
        begin = W::first_tap(output.w) - tap;
        end = (W::clipped ? hf::min(W::window, W::size - left) : W::window) - tap;
        wanted &= begin < chunk && end > 0;
        values = load_chunk<source_total, READ_ONCE>(wanted, x, corner + tap, neutral_element());
#else
        at = place(tap_d, tap_h, along);
        wanted &= !W::clipped || hf::u32(left + along) < W::size;
        values = load_or<width, READ_ONCE>(wanted, x + corner + along * INNER, neutral_element());
#endif
    }

    HF_DEVICE void append_to(Best (&best)[VECTOR]) const {
        const auto wide = hf::convert<float>(values);
        if constexpr (along_rows) {
            const auto masked = [&](int i) { return aligned || (i >= begin && i < end) ? wide[i] : neutral(); };
            Best own{masked(0), 0};
            HF_UNROLL for (int i = 1; i < width; ++i) own.append(masked(i), i);
            best[0].append(own.value, at + own.place);
        } else {
            HF_UNROLL for (int i = 0; i < width; ++i) best[i].append(wide[i], at);
        }
    }
};

HF_DEVICE void finish(const Best (&best)[VECTOR], Flat item, T* y, INDEX* indices) {
    const Output output(item);
    Vec<float, VECTOR> values;
    Vec<INDEX, VECTOR> winners;
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) {
        values[i] = IS_MAX ? best[i].value : best[i].value * average_weight(output.d, output.h, output.w);
        winners[i] = index_of(best[i].place, output.d, output.h, output.w);
    }
    hf::store(y + item * VECTOR, hf::convert<T>(values));
    if constexpr (saves_indices) hf::store(indices + item * VECTOR, winners);
}

// Leaves each item's result with the first thread of its split.
HF_DEVICE void join_split(Best (&best)[VECTOR]) {
    constexpr int group = LANES * SPLIT, waves = group / HF_WAVE;
    HF_UNROLL for (int mask = LANES; mask < hf::min(group, HF_WAVE); mask *= 2)
        HF_UNROLL for (int i = 0; i < VECTOR; ++i)
            best[i].merge({hf::shuffle_xor(best[i].value, mask), saves_indices ? hf::shuffle_xor(best[i].place, mask) : 0});
    if constexpr (waves > 1) {
        constexpr int slots = THREADS / HF_WAVE * LANES;
        Best* mine = hf::lds<Best>() + hf::wave() * LANES + hf::lane();
        if (hf::lane() < LANES) {
            HF_UNROLL for (int i = 0; i < VECTOR; ++i) mine[i * slots] = best[i];
        }
        __syncthreads();
        if (threadIdx.x % group < LANES)
            for (int wave = 1; wave < waves; ++wave)
                HF_UNROLL for (int i = 0; i < VECTOR; ++i) best[i].merge(mine[i * slots + wave * LANES]);
    }
}

HF_KERNEL(pool_wide, THREADS, POOL_TENSORS, Best* __restrict__ partials) {
    const int share = threadIdx.x / LANES % SPLIT, part = blockIdx.x % PARTS;
    const Flat item = Flat(blockIdx.x / PARTS) * (THREADS / SPLIT) + threadIdx.x / (LANES * SPLIT) * LANES +
                      threadIdx.x % LANES;
    const Output output(hf::min(item, items - 1));
    Best best[VECTOR];
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) best[i] = {neutral(), 0};
    HF_NO_UNROLL for (int round = 0; round < batches; ++round) {
        Piece pieces[batch];
        HF_UNROLL for (int i = 0; i < batch; ++i)
            pieces[i].load(source, output, ((part * batches + round) * batch + i) * SPLIT + share);
        HF_UNROLL for (int i = 0; i < batch; ++i) pieces[i].append_to(best);
    }
    join_split(best);
    if (share || item >= items) return;
    if constexpr (PARTS == 1) {
        finish(best, item, target, indices);
    } else {
        HF_UNROLL for (int i = 0; i < VECTOR; ++i) partials[(item * VECTOR + i) * PARTS + part] = best[i];
    }
}

#if PARTS > 1
// One wave for each item.
HF_KERNEL(pool_parts, HF_WAVE, T* __restrict__ y, INDEX* __restrict__ indices, const Best* __restrict__ partials) {
    const Flat item = blockIdx.x;
    Best best[VECTOR];
    HF_UNROLL for (int i = 0; i < VECTOR; ++i) {
        best[i] = {neutral(), 0};
        HF_UNROLL for (int first = 0; first < PARTS; first += HF_WAVE)
            if (first + hf::lane() < PARTS) best[i].merge(partials[(item * VECTOR + i) * PARTS + first + hf::lane()]);
    }
    HF_UNROLL for (int mask = 1; mask < hf::min(PARTS, HF_WAVE); mask *= 2)
        HF_UNROLL for (int i = 0; i < VECTOR; ++i) best[i].merge(hf::shuffle_xor(best[i], mask));
    if (hf::lane() == 0) finish(best, item, y, indices);
}
#endif
