// The tables of patch.hip, and how its pixels and positions are counted.
#include "tile/loader.h"
#include "tile/writer.h"

// The image is read at pixel * step + origin + offset. Offsets are a shift in steps plus a residue.
struct Dimension { int pixels, positions, image_length, step, origin, residues, residue_step, phases, result_length; };
struct Strides {
    INDEX group, outer, channel, depth, height, width;
    HF_DEVICE constexpr INDEX at(int image, int d, int h, int w) const { return image * outer + d * depth + h * height + w * width; }
};
struct Channels { int reduced, written; };

constexpr Dimension down{ROWS}, across{COLUMNS}, deep{DEPTHS};  // in depth, each tap is a residue
constexpr Strides image_strides{IMAGE_STRIDES}, filter_strides{FILTER_STRIDES}, result_strides{RESULT_STRIDES};
constexpr Channels merged{MERGED_CHANNELS}, original{CHANNELS};

constexpr int granule_size = 16 / sizeof(T), step_granules = hf::matrix::depth_bytes / 16;
constexpr int granule_channels = granule_size / FOLD, stage_channels = GRANULES * granule_channels;
constexpr int chunks = (merged.reduced + stage_channels - 1) / stage_channels, stage_count = deep.residues * chunks;
constexpr int tiles_n = (merged.written + tile_channels - 1) / tile_channels;

using Weights = LdsTile<T, TILE_N, STEPS * step_granules * granule_size, false, hf::matrix::packed_row_bytes / sizeof(T)>;
using Sums = Product<T, down.phases * across.phases, wave_m / 16, wave_n / 16, false, Weights, WAVES_M, MATH, true>;

// What the kernel is given. The steps are those of all groups.
struct Arguments {
    const T *image, *packed, *filter;
    T* result;
    LoadSteps x_steps;
    Epilogue epilogue;
    fused::Moments* partials;
};

// A pixel or a position, by slice and by its row and column in the strip.
struct Point {
    int slice, row, column;

    HF_DEVICE Point(unsigned index, unsigned rows, unsigned columns)
        : slice(index / columns / rows), row(index / columns % rows), column(index % columns) {}
    HF_DEVICE int image() const { return unsigned(slice) / STRIPS / deep.pixels; }
    HF_DEVICE int depth() const { return unsigned(slice) / STRIPS % deep.pixels; }
    HF_DEVICE int whole_column() const { return unsigned(slice) % STRIPS * across.pixels + column; }
};

HF_DEVICE int position_of(int pixel) {
    const Point at(hf::min(pixel, PIXELS - 1), down.pixels, across.pixels);
    return (at.slice * down.positions + at.row) * across.positions + at.column;
}
