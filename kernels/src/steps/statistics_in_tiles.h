// The statistics of a block in which each thread holds a tile of outputs, of `Channels` channels.
//
// The threads make `Sets` sets of `Members`. Those of a set share their channels and, PER_IMAGE, their image.
#include "statistics.h"

namespace fused {

// for_each(visit) calls visit(channel, value) for those of a thread's outputs that exist.
template <int Channels, class ForEach>
HF_DEVICE void gather_moments(Moments (&own)[Channels], ForEach for_each) {
    for_each([&](int channel, float value) { own[channel].count += 1, own[channel].first += value; });
    if constexpr (WITH_VARIANCE) {
        HF_UNROLL for (int c = 0; c < Channels; ++c) own[c].first *= hf::reciprocal(hf::max(own[0].count, 1.0f));
        for_each([&](int c, float value) { own[c].squares += (value - own[c].first) * (value - own[c].first); });
    }
}

// Merges each set's moments, and calls write(set, channel, moments) once for each. All of the block's threads must call
// it, with a `member` of -1 if they have no tile. `table_bytes` in solvers/steps/launches.py gives the size of `table`,
// in LDS that the block may still be reading.
template <int Threads, int Sets, int Members, int Channels, class Write>
HF_DEVICE void merge_sets(float* table, const Moments (&own)[Channels], int set, int member, Write write) {
    constexpr int pitch = (1 + (1 + WITH_VARIANCE) * Channels) * Sets | 1, statistics = Sets * Channels;
    constexpr int most = hf::min(hf::min(Members, HF_WAVE), hf::max(1, Threads / statistics));
    constexpr int team = most >= 32 ? 32 : most >= 16 ? 16 : most >= 8 ? 8 : most >= 4 ? 4 : most >= 2 ? 2 : 1;
    __syncthreads();
    if (member >= 0) {
        float* row = table + member * pitch + set;
        row[0] = own[0].count;
        HF_UNROLL for (int c = 0; c < Channels; ++c) {
            row[(1 + c) * Sets] = own[c].first;
            if (WITH_VARIANCE) row[(1 + Channels + c) * Sets] = own[c].squares;
        }
    }
    __syncthreads();
    HF_NO_UNROLL for (int first = 0; first < statistics; first += Threads / team) {
        const int number = first + threadIdx.x / team, its_set = hf::min(number / Channels, Sets - 1), c = number % Channels;
        Moments all{};
        for (int other = threadIdx.x % team; other < Members; other += team) {
            const float* row = table + other * pitch + its_set;
            all.merge({row[0], row[(1 + c) * Sets], WITH_VARIANCE ? row[(1 + Channels + c) * Sets] : 0});
        }
        HF_UNROLL for (int mask = 1; mask < team; mask *= 2) all.merge_lane(mask);
        if (number < statistics && threadIdx.x % team == 0) write(its_set, c, all);
    }
}

}  // namespace fused
