// A group norm's shape, how it is cut into tiles, and where a thread's items lie. solvers/norm/group/tiles.py writes it.
//
// A block takes one tile: `width` neighbouring channels of one sample, at one slice of their positions. A band is the
// fewest neighbouring channels that are whole groups and whole tiles' widths, and `shares` tiles cover it. In a block,
// `across` threads take different channels, and `lanes` threads share the same ones. Any further threads are idle.

#define ROWS 0     // channels first: an item is an aligned vector of one channel
#define COLUMNS 1  // channels last: an item is a vector of channels at one position
#define STRIDED 2  // any strides, and VECTOR is 1

struct Shape {
    Index samples, channels, groups, positions, items, ragged;
    Length group_channels;
    Offsets<3> sample_strides, channel_strides;
    Axes<3, 3> spatial;

    Index channels_inner;  // whether neighbouring threads take different channels
    Index width, across, lanes, per_slice, slices, bands, shares, tile_groups;
    Index merged;  // whether a launch of its own merges each group's partial sums
    Index lag, parameter_width;

    HF_DEVICE Index tiles() const { return samples * bands * shares; }

    HF_DEVICE Offsets<3> start(Index sample, Index channel) const {
        Offsets<3> at;
        HF_UNROLL for (int t = 0; t < 3; ++t) at.in[t] = sample * sample_strides.in[t] + channel * channel_strides.in[t];
        return at;
    }
};

struct Tile {
    Index sample, band, share;

    // Tiles that run at the same time read neighbouring memory.
    HF_DEVICE static Tile in_memory_order(const Shape& shape, Index number) {
        if (!shape.channels_inner) return in_band_order(shape, number);
        return {number / shape.bands / shape.shares, number % shape.bands, number / shape.bands % shape.shares};
    }

    HF_DEVICE static Tile in_band_order(const Shape& shape, Index number) {
        return {number / shape.shares / shape.bands, number / shape.shares % shape.bands, number % shape.shares};
    }
};

struct Walk {
    static constexpr int channels = LAYOUT == COLUMNS ? VECTOR : 1, elements = VECTOR;
    const Shape& shape;
    Offsets<3> start;

    HF_DEVICE Place<VECTOR> at(Index item) const {
        using Vector = Window<VECTOR>;
        const Index first = start.in[in_x];
        if (LAYOUT == ROWS) return Place<VECTOR>::of(Vector::of_row(first, shape.positions, item, shape.ragged));
        if (LAYOUT == COLUMNS) return Place<VECTOR>::of(Vector{first + item * shape.spatial.axes[0].strides[in_x], 0, VECTOR});
        auto offsets = shape.spatial.locate(item);
        HF_UNROLL for (int t = 0; t < 3; ++t) offsets.in[t] += start.in[t];
        return Place<VECTOR>::of(offsets);
    }
};
