// The statistics of a block in which each thread holds a tile of outputs, of `Channels` channels.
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

// A place among tiles or blocks. `pixel` counts through an image.
struct TilePlace { int image, channel, pixel; };

// A block has `Images` x `Slots` x `Pixels` tiles, and the output has those `lengths`.
// All of its threads must call this, with a `tile` whose pixel is -1 if they have none. It writes the block's part.
// `table_bytes` in solvers/steps/launches.py gives the size of `table`, in LDS that the block may still be reading.
template <int Threads, int Images, int Slots, int Pixels, int Channels>
HF_DEVICE void write_block_moments(StatisticsOutput output, float* table, const Moments (&own)[Channels], TilePlace tile,
                                   TilePlace block, int blocks_per_image, TilePlace lengths) {
    // The threads of a set share their channels and, PER_IMAGE, their image.
    constexpr int images = PER_IMAGE ? Images : 1, sets = images * Slots, members = Images / images * Pixels;
    const int set = PER_IMAGE * tile.image * Slots + tile.channel, member = !PER_IMAGE * tile.image * Pixels + tile.pixel;
    constexpr int pitch = (1 + (1 + WITH_VARIANCE) * Channels) * sets | 1, statistics = sets * Channels;
    constexpr int most = hf::min(hf::min(members, HF_WAVE), hf::max(1, Threads / statistics));
    constexpr int team = most >= 32 ? 32 : most >= 16 ? 16 : most >= 8 ? 8 : most >= 4 ? 4 : most >= 2 ? 2 : 1;
    __syncthreads();
    if (tile.pixel >= 0) {
        float* row = table + member * pitch + set;
        row[0] = own[0].count;
        HF_UNROLL for (int c = 0; c < Channels; ++c) {
            row[(1 + c) * sets] = own[c].first;
            if (WITH_VARIANCE) row[(1 + Channels + c) * sets] = own[c].squares;
        }
    }
    __syncthreads();
    HF_NO_UNROLL for (int first = 0; first < statistics; first += Threads / team) {
        const int number = first + threadIdx.x / team, its_set = hf::min(number / Channels, sets - 1), c = number % Channels;
        Moments all{};
        for (int other = threadIdx.x % team; other < members; other += team) {
            const float* row = table + other * pitch + its_set;
            all.merge({row[0], row[(1 + c) * sets], WITH_VARIANCE ? row[(1 + Channels + c) * sets] : 0});
        }
        HF_UNROLL for (int mask = 1; mask < team; mask *= 2) all.merge_lane(mask);
        const int image = block.image * images + its_set / Slots, channel = (block.channel * Slots + its_set % Slots) * Channels + c;
        if (number < statistics && threadIdx.x % team == 0 && image < lengths.image && channel < lengths.channel)
            output.write(all, (hf::i64(image) * blocks_per_image + block.pixel) * lengths.channel + channel);
    }
}

}  // namespace fused
