// One thread's pass over its share of a norm's data.
//
// The thread keeps to the same channels, and takes every `lanes`th item from `begin` to `end`, in batches of UNROLL. A
// `Walk` says where an item lies: `at(item)` is a Place of `elements` elements, which belong to `channels` channels,
// either one or one each. The items are summed forwards and applied backwards, so the batch read last is still in
// registers, and those before it are the likeliest to be in a cache.
#include "platform/load_wait.h"
#include "data.h"

// With `GateOnce`, summing writes dresidual, and applying reads that in place of both dy and the residual.
template <class Walk, bool GateOnce = true>
struct Slice {
    static constexpr int channels = Walk::channels, elements = Walk::elements;
    static constexpr bool keeps_gate = GateOnce && gated && RESIDUAL;
    using Lines = Line[channels];
    using Values = hf::Vec<Acc, elements>;

    const Data& data;
    Walk walk;
    Index begin, end;
    int lane, lanes;
    bool active;
    struct { Loaded<T, elements> x, dy, residual; } held[UNROLL];

    HF_DEVICE Index item(Index batch, int u) const { return begin + (batch * UNROLL + u) * lanes + lane; }
    HF_DEVICE bool has(Index batch, int u) const { return active && item(batch, u) < end; }
    HF_DEVICE Index batches() const { return hf::ceil_div<Index>(end - begin, lanes * UNROLL); }
    HF_DEVICE Place<elements> place(Index batch, int u) const { return walk.at(hf::min(item(batch, u), end - 1)); }

    template <class Read>
    HF_DEVICE void load(Index batch, Read read) {
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const auto at = place(batch, u);
            read(held[u], has(batch, u) & at.any(), at);
        }
    }

    template <class State>
    HF_DEVICE void load_to_sum(Index batch) {
        load(batch, [&](auto& to, bool wanted, const Place<elements>& at) {
            constexpr bool once = keeps_gate && stream_loads;
            to.x.template load_if<false>(wanted, data.x + at.offset);
            if constexpr (has_gradients<State>) {
                to.dy.template load_if<once>(wanted, data.dy + at.dy);
                to.residual.template load_if<once>(reads_residual && wanted, data.residual + at.out);
            }
        });
    }

    // After a sum, the last batch lacks only what `Summed` leaves to load: a forward residual.
    template <bool Summed = false>
    HF_DEVICE void load_to_apply(Index batch) {
        if constexpr (Summed && BACKWARD) return;
        load(batch, [&](auto& to, bool wanted, const Place<elements>& at) {
            if constexpr (!Summed) to.x.template load_if<stream_loads>(wanted, data.x + at.offset);
            to.dy.template load_if<stream_loads>(BACKWARD && wanted, keeps_gate ? data.dresidual + at.out : data.dy + at.dy);
            to.residual.template load_if<stream_loads>(reads_residual && !keeps_gate && wanted, data.residual + at.out);
        });
    }

    HF_DEVICE Values shifted_x(const Lines& lines, int u) const {
        Values x = held[u].x.template as<Acc>();
        if constexpr (SHIFTED) HF_UNROLL for (int e = 0; e < elements; ++e) x[e] -= lines[e % channels].mean;
        return x;
    }

    HF_DEVICE Values gate(const Lines& lines, int u) const {
        const Values x = held[u].x.template as<Acc>(), residual = held[u].residual.template as<Acc>();
        Values dy = held[u].dy.template as<Acc>();
        HF_UNROLL for (int e = 0; e < elements; ++e) dy[e] = data.gate(lines[e % channels], x[e], residual[e], dy[e]);
        return dy;
    }

    template <class State, int Count>
    HF_DEVICE hf::Vec<Acc, Count> pivots(const Lines& lines) const {
        hf::Vec<Acc, Count> chosen;
        const auto at = place(0, 0);
        HF_UNROLL for (int s = 0; s < Count; ++s) {
            if constexpr (!has_moments<State>) chosen[s] = lines[s * (channels / Count)].mean;
            else if (Walk::channels == elements) chosen[s] = held[0].x.template as<Acc>()[s * (elements / Count)];
            else chosen[s] = hf::convert<Acc>(data.x[at.offset + (at.any() ? at.low : at.high - 1)]);
            if constexpr (SHIFTED) chosen[s] -= lines[s * (channels / Count)].mean;
        }
        return chosen;
    }

    // This thread's sums, for `Count` equal runs of its channels. The first batch must be loaded.
    template <class State, int Count = channels>
    HF_DEVICE States<State, Count> sum(const Lines& lines) {
        constexpr int run = elements / Count;
        States<State, Count> sums{};
        auto pivot = pivots<State, Count>(lines);
        Acc count = 0;
        HF_NO_UNROLL for (Index b = 0;;) {
            Batch batch[Count] = {};
            int added = 0;
            if constexpr (keeps_gate) hf::await_loads();
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (!has(b, u)) continue;
                const auto at = place(b, u);
                const Values x = shifted_x(lines, u), dy = has_gradients<State> ? gate(lines, u) : Values{};
                if constexpr (keeps_gate) {
                    held[u].dy.hold(hf::convert<T>(dy));
                    at.template store<false>(data.dresidual, held[u].dy.template as<T>());
                }
                if (at.full()) {
                    HF_UNROLL for (int e = 0; e < elements; ++e) batch[e / run].add(x[e] - pivot[e / run], dy[e]);
                } else {
                    HF_UNROLL for (int e = 0; e < elements; ++e)
                        if (at.has(e)) batch[e / run].add(x[e] - pivot[e / run], dy[e]);
                }
                added += hf::max(at.high - at.low, 0) / Count;
            }
            count += added;
            HF_UNROLL for (int s = 0; s < Count; ++s) batch[s].join(sums.at[s], pivot[s], count);
            if (++b >= batches()) break;
            load_to_sum<State>(b);
        }
        return count == 0 ? States<State, Count>{} : sums;  // a mean of 0 lets an empty state merge exactly
    }

    // The last batch must be loaded.
    HF_DEVICE void apply(const Lines& lines) {
        HF_NO_UNROLL for (Index b = batches() - 1;;) {
            hf::await_loads();
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (!has(b, u)) continue;
                const auto at = place(b, u);
                Values values = held[u].x.template as<Acc>();
#if BACKWARD
                const Values dy = keeps_gate ? held[u].dy.template as<Acc>() : gate(lines, u);
                if constexpr (RESIDUAL && !keeps_gate) at.template store<stream_stores>(data.dresidual, hf::convert<T>(dy));
                HF_UNROLL for (int e = 0; e < elements; ++e) values[e] = lines[e % channels].dx(values[e], dy[e]);
#else
                const Values residual = held[u].residual.template as<Acc>();
                HF_UNROLL for (int e = 0; e < elements; ++e) values[e] = data.y(lines[e % channels], values[e], residual[e]);
#endif
                at.template store<stream_stores>(data.out, hf::convert<T>(values));
            }
            if (--b < 0) break;
            load_to_apply(b);
        }
    }
};
