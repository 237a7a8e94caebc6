// With GUARDED, patch.hip multiplies parts of the image by zero weights: other groups' channels, folded columns beyond
// the filter, or a step's padding. An infinity or a NaN there would spoil sums that do not depend on it.
//
// It leaves none of that pixel's channels finite, so a lane need look at only two sums of each of its pixels. (One
// would also stop at an infinite weight.) After the tile is written, it stores those pixels again, from the definition.
#include "definition.h"
#include "patch_tile.h"

struct SpoiltPixels {
    using Op = Sums::Op;
    // A lane's results lie on so many pixels of a fragment. The first on each is a multiple of Op::run.
    static constexpr int per_lane = Op::m_per_lane, count = down.phases * across.phases * Sums::rows * per_lane;
    static_assert(count <= 64, "a bit for each of a lane's pixels");
    using Bits = hf::Either<(count > 32), hf::u64, hf::u32>;

    // A weight-stationary block mends after its last tile, which keeps this out of its loop. So these cover several tiles.
    Bits bits = 0;
    int first_pixel = PIXELS, last_pixel = 0;

    HF_DEVICE void look_at(const Tile& tile, const Sums& product) {
        Bits own = 0;
        HF_UNROLL for (int i = 0; i < count * GUARDED; ++i) {
            const float* two = product.sums[i / per_lane / Sums::rows][i / per_lane % Sums::rows] + i % per_lane * Op::run;
            own |= Bits(!hf::is_finite(fminf(fabsf(two[0]), fabsf(two[1])))) << i;
        }
        first_pixel = own && !bits ? tile.first_pixel : first_pixel;
        last_pixel = own ? tile.first_pixel : last_pixel;
        bits |= own;
    }

    HF_DEVICE void mend(Tile tile, const Arguments& given) const {
        if (!GUARDED || __builtin_expect(bits == 0, 1)) return;
        if (STATIONARY_BLOCKS) tile.first_pixel = first_pixel;
        HF_NO_UNROLL do {
            HF_NO_UNROLL for (int i = 0; i < count; ++i)
                if (bits >> i & 1) mend_pixel(tile, i, given);
            tile.first_pixel += STATIONARY_BLOCKS * TILE_M;
        } while (STATIONARY_BLOCKS && tile.first_pixel <= last_pixel);
    }

    static HF_DEVICE void mend_pixel(const Tile& tile, int i, const Arguments& given) {
        constexpr Definition<INDEX> convolution{CONVOLUTION};
        const int layer = i / per_lane / Sums::rows, mn = Op::first(i % per_lane * Op::run);
        const int pixel = tile.pixel_of(i / per_lane % Sums::rows * 16 + mn);
        const Point at(pixel, down.pixels, across.pixels);
        const int h = at.row * down.phases + layer / across.phases, w = at.whole_column() * across.phases + layer % across.phases;
        if (pixel >= PIXELS || h >= down.result_length || w >= across.result_length) return;
        const INDEX offset = result_strides.at(at.image(), at.depth(), h, w);
        HF_NO_UNROLL for (int r = 0; r < Sums::columns * Sums::results; ++r) {
            const int channel = tile.own_channel() + r / Sums::results * 16 + Op::second(r % Sums::results);
            if (Op::first(r % Sums::results) != mn || channel >= merged.written) continue;
            const float sum = convolution.data_sum<FORWARD, true>(
                given.image, given.filter, {{at.image(), tile.group() * merged.written + channel, at.depth(), h, w}}, given.x_steps.prologue);
            tile.epilogue(given).store<1>(tile.result(given), offset + channel * result_strides.channel, channel, hf::Vec<float, 1>{{sum}});
        }
    }
};
