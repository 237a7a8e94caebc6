// One tile of patch.hip: which pixels each wave has, where their fragments lie, and how their sums are written.
#include "patch_loaders.h"

// Where one of a step's granules of depth lies in the patch: its plane, and the shift of its tap.
HF_DEVICE int shift_of(int step, int granule) {
    constexpr int shifts[] = {SHIFTS};
    return shifts[step * step_granules + granule];
}

// The same, less that of the step's first granule, for a `granule` that differs between lanes. Most steps have the
// same distances, and so share this value.
HF_DEVICE int further_shift(int step, unsigned granule) {
    const int gap = shift_of(step, 1) - shift_of(step, 0);
    int shift = granule * gap;
    HF_UNROLL for (int g = 2; g < step_granules; ++g) shift += granule >= g ? shift_of(step, g) - shift_of(step, g - 1) - gap : 0;
    return shift;
}

struct Positions { int at[Sums::rows]; };

// TILE_M pixels by TILE_N channels of one group, and this wave's share of them.
struct Tile {
    int first_pixel, column_tile;

    HF_DEVICE int group() const { return column_tile / tiles_n; }
    HF_DEVICE int first_channel() const { return column_tile % tiles_n * tile_channels; }
    HF_DEVICE int channels() const { return hf::min(tile_channels, merged.written - first_channel()); }
    HF_DEVICE int own_channel() const { return first_channel() + own_n() / halves; }

    HF_DEVICE T* result(const Arguments& given) const { return given.result + group() * result_strides.group; }
    HF_DEVICE Epilogue epilogue(const Arguments& given) const { return given.epilogue.from(group() * merged.written, group() * result_strides.group); }

    // Of a place along this wave's M. Those are consecutive pixels or, with STACKED, 16 columns of consecutive rows. A tap
    // one row further down then needs only one fragment that the wave does not have yet.
    HF_DEVICE int pixel_of(unsigned m) const {
        constexpr int width = STACKED ? across.pixels : 16, abreast = width / 16;
        const unsigned wave = hf::wave() % WAVES_M;
        return first_pixel + wave / abreast * (abreast * wave_m) + wave % abreast * 16 + (STACKED ? m / 16 * width + m % 16 : m);
    }

    HF_DEVICE ImageLoader loader(const Arguments& given) const {
        const int last_position = position_of(first_pixel + TILE_M - 1) + REACH;
        return ImageLoader(given.image + group() * image_strides.group, given.x_steps.of_group(group()), position_of(first_pixel), last_position);
    }

    // Where in the patch each of this lane's pixels starts.
    HF_DEVICE Positions own_positions() const {
        Positions positions;
        HF_UNROLL for (int row = 0; row < Sums::rows; ++row) {
            const int pixel = pixel_of(row * 16 + Sums::Op::own_mn());
            if (STACKED && row > 0) positions.at[row] = positions.at[row - 1] + across.positions;
            else positions.at[row] = STACKED && pixel >= PIXELS ? 0 : hf::kept(position_of(pixel) - position_of(first_pixel));
        }
        return positions;
    }

    HF_DEVICE auto writer(int phase) const {
        const auto pixel_spot = [phase, tile = *this](unsigned i) {
            const int pixel = tile.pixel_of(i / across.phases);
            const Point at(pixel, down.pixels, across.pixels);
            const int h = at.row * down.phases + phase, w = at.whole_column() * across.phases + i % across.phases;
            return Spot<INDEX>{result_strides.at(at.image(), at.depth(), h, w), pixel < PIXELS && h < down.result_length && w < across.result_length};
        };
        const auto channel_spot = [channel = own_channel()](int j) {
            return Spot<INDEX>{(channel + j) * result_strides.channel, merged.written % tile_channels == 0 || channel + j < merged.written};
        };
        return sums_writer<Sums, OUT_ALONG_PIXELS, OUT_WIDTH, across.phases>(pixel_spot, channel_spot);
    }

    HF_DEVICE void prefetch_residual(const Epilogue& epilogue) const {
        HF_UNROLL for (int phase = 0; phase < down.phases * !EARLY_RESIDUAL; ++phase)
            writer(phase).prefetch<STACKED && OUT_ALONG_PIXELS ? 16 : decltype(writer(0))::length>(epilogue);
    }
};

// A tile's share of the result. With EARLY_RESIDUAL, its residual waits in registers during the product.
struct TileOutput {
    using Writer = decltype(Tile{}.writer(0));
    Tile tile;
    Epilogue epilogue;
    Writer::Residuals residuals[down.phases];

    HF_DEVICE TileOutput(Tile tile, const Epilogue& of_group) : tile(tile), epilogue(of_group) {
        HF_UNROLL for (int phase = 0; phase < down.phases * EARLY_RESIDUAL; ++phase)
            tile.writer(phase).load_residuals<Writer::parts>(residuals[phase], epilogue);
    }

    HF_DEVICE void write(const Sums& product, T* strips, const Arguments& given) {
        TileStatistics::start();
        for_each_constant<down.phases>([&](auto number) {
            constexpr int phase = decltype(number)::value;
            tile.writer(phase).write<EARLY_RESIDUAL>(product, phase * across.phases, strips, tile.result(given), epilogue,
                                                     tile.own_channel(), merged.written, residuals[phase]);
        });
        const hf::i64 part = tile.first_pixel / TILE_M;
        TileStatistics::finish(given.partials, (part * GROUPS + tile.group()) * merged.written + tile.first_channel(), tile.channels());
    }
};

HF_DEVICE void multiply(Sums& product, int step, const T* planes, const Positions& positions, const T* weights) {
    const auto layer = [](int i) {
        constexpr int layers[] = {LAYERS};
        return layers[i];
    };
    const auto at = [&](int i, int row, int, unsigned k) {
        return planes + int(granule_size * (positions.at[row] + further_shift(i, k / granule_size)) + k % granule_size) +
               granule_size * shift_of(i, 0);
    };
    const auto slides = [](int i) {
        bool is_one_row_down = i > 0;
        HF_UNROLL for (int g = 0; g < step_granules; ++g) is_one_row_down &= shift_of(i, g) == shift_of(hf::max(i - 1, 0), g) + across.positions;
        return is_one_row_down;
    };
    if constexpr (STACKED) product.step<STEPS>(step, layer, at, weights, own_n(), slides);
    else product.step<STEPS>(step, layer, at, weights, own_n());
}
