// A convolution as a matrix product over three axes, each a mixed-radix number:
//
//     pixel (n, d, h, w)        window (z, y, x, c) or, with CHANNELS_OUTER, (c, z, y, x)        channel (k)
//
// The image is indexed by pixel and window, the filter by channel and window, and the result by pixel and channel.
// An element's offset is a sum of two parts, one from each of its axes. solvers/conv/gemm_view.py fills in the structs.
#include "tile/loader.h"
#include "tile/writer.h"

struct Axis {
    int count;
    hf::Divisor radix[3];  // of all digits but the slowest
    int fastest;           // the fastest digit's true length; its radix may be padded
};

// One spatial dimension. The image is read at pixel * image_step + tap * tap_step + origin.
struct Dimension {
    int image_length, image_step, tap_step, origin;
    int checked;  // whether that can fall outside the image
    // For backward data with a stride, where each phase (result coordinate mod stride) is a product of its own.
    int phases, filter_step, dilation, filter_length, result_length;
};

struct Sizes {
    int groups, channels;
    Axis pixels, window;
    Dimension dimensions[3];
    struct { hf::Divisor most, fewer; } phase_taps[2];  // how many a phase has, down and across
};

// `outer` is the stride of n in the image and the result, and of k in the filter.
struct TensorStrides { INDEX group, outer, channel, spatial[3]; };
// With EVEN_ROWS, all neighbouring rows of the product lie `out_row` apart in the output.
struct Strides { TensorStrides image, filter, result; INDEX out_row; };

enum Role { Image, Filter, Result };
enum AxisName { Pixel, Window, Channel };
constexpr AxisName first_axis = WEIGHT_GRADIENT ? Window : Pixel, depth_axis = WEIGHT_GRADIENT ? Pixel : Window;
constexpr Role b_role = WEIGHT_GRADIENT ? Result : Filter, out_role = WEIGHT_GRADIENT ? Filter : Result;

// How an operand is loaded: in the runs of tile/loader.h. `depth_stride` is the distance between any two neighbouring
// depths, or 0 if it varies. If the image is `shifted`, one load serves the runs of so many taps along the width.
struct Runs { bool along_mn; int width; bool gathered; int shifted; INDEX depth_stride; };
constexpr Runs a_runs{A_RUNS}, b_runs{B_RUNS};

// One axis's part of an element's position.
struct Place {
    INDEX offset;
    int room;   // how many elements exist from here on along the fastest digit
    int at[3];  // its part of the image's coordinates
    unsigned taps;  // with TAP_MASKS, a bit for each tap along each dimension: a window's own, or those that a pixel lacks
    int image, channel;  // of a pixel, and of a window
    int index;           // of a depth
    bool is_skipped;     // of a tile's row
};

struct Shape : Sizes {
    Strides strides;
    int phase[3], first_tap[3];

    HF_DEVICE int phase_count() const {
        return PHASED ? dimensions[0].phases * dimensions[1].phases * dimensions[2].phases : 1;
    }

    // Keeps only the taps that reach results of one phase, so that no zeros are multiplied. Phases are numbered by their
    // first tap, and those that no tap reaches come last. This is `Dimension.read_by` of gemm_view.py.
    HF_DEVICE void enter_phase(unsigned number) {
        window.count = window.radix[2];
        HF_UNROLL for (int j = 2; j >= 0; --j) {
            Dimension& dim = dimensions[j];
            const int own = number % dim.phases, most = hf::ceil_div(dim.filter_length, dim.filter_step);
            number /= dim.phases;
            first_tap[j] = own % dim.filter_step;
            const int reached = first_tap[j] * dim.dilation + own / dim.filter_step - dim.origin;
            phase[j] = (reached % dim.phases + dim.phases) % dim.phases;
            dim.origin = (phase[j] - reached) / dim.phases;
            const bool is_short = first_tap[j] + (most - 1) * dim.filter_step >= dim.filter_length;
            window.count *= own < dim.filter_step ? most - is_short : 0;
            // A static kernel thus picks one of two constants.
            if (j > 0) window.radix[j - 1] = is_short ? hf::Divisor(phase_taps[j - 1].fewer) : hf::Divisor(phase_taps[j - 1].most);
        }
    }

    template <AxisName Name>
    HF_DEVICE int count() const { return Name == Pixel ? pixels.count : Name == Window ? window.count : channels; }

    template <Role Of>
    HF_DEVICE const TensorStrides& of() const {
        return Of == Image ? strides.image : Of == Filter ? strides.filter : strides.result;
    }

    // The place of `index + more`, where adding `more` must change only the fastest digit.
    template <Role Of, AxisName Name>
    HF_DEVICE Place place(int index, int more = 0) const {
        const TensorStrides& stride = of<Of>();
        if constexpr (Name == Channel) return {(index + more) * (Of == Filter ? stride.outer : stride.channel), channels - index, {}};
        const Axis& axis = Name == Pixel ? pixels : window;
        int digits[4];
        HF_UNROLL for (int i = 3; i > 0; --i) {
            // With a static shape the compiler knows the divisor, and learns more from a plain division.
            const int rest = DYNAMIC || (PHASED && Name == Window && i < 3) ? axis.radix[i - 1].divide(index)
                                                                            : unsigned(index) / unsigned(axis.radix[i - 1]);
            digits[i] = index - rest * axis.radix[i - 1];
            index = rest;
        }
        digits[0] = index;
        digits[3] += more;

        constexpr int spatial = Name == Pixel || CHANNELS_OUTER;
        Place place{digits[spatial ? 0 : 3] * (Name == Pixel ? stride.outer : stride.channel), axis.fastest - digits[3], {}};
        place.image = place.channel = digits[spatial ? 0 : 3];
        HF_UNROLL for (int j = 0, bit = 0; j < 3; bit += dimensions[j++].filter_length) {
            const Dimension& dim = dimensions[j];
            int at = digits[spatial + j];
            if (Of == Image) at = Name == Pixel ? at * dim.image_step + dim.origin : at * dim.tap_step;
            if (PHASED && Of == Filter) at = at * dim.filter_step + first_tap[j];
            if (PHASED && Of == Result) at = at * dim.phases + phase[j];
            if (PHASED && Of == Result && at >= dim.result_length) place.room = 0;
            if (TAP_MASKS && dim.checked && Name == Window) place.taps |= 1u << (bit + digits[spatial + j] & 31);
            if (TAP_MASKS && dim.checked && Name == Pixel)
                HF_UNROLL for (int tap = 0; tap < dim.filter_length; ++tap)
                    place.taps |= unsigned(unsigned(at + tap * dim.tap_step) >= dim.image_length) << (bit + tap);
            place.at[j] = at;
            place.offset += (at - (Of == Image && Name == Pixel) * corner(j)) * stride.spatial[j];
        }
        return place;
    }

    // The image's offsets count from the corner of its padding, so that a pixel's part is never negative.
    HF_DEVICE int corner(int j) const {
        return PHASED ? 0 : -hf::round_up(hf::max(-dimensions[j].origin, 0), j == 2 && a_runs.shifted ? a_runs.width : 1);
    }

    HF_DEVICE bool in_image(const Place& a, const Place& b, int more_columns = 0) const {
        if (TAP_MASKS) return !(a.taps & b.taps);
        bool inside = true;
        HF_UNROLL for (int j = 0; j < 3; ++j)
            if (DYNAMIC || dimensions[j].checked)
                inside &= unsigned(a.at[j] + b.at[j] + (j == 2) * more_columns) < unsigned(dimensions[j].image_length);
        return inside;
    }
};

// One operand, as tile/loader.h sees it. With ONE_TAP_STAGES the window's channels are a multiple of TILE_K, so each stage
// is whole and lies within one tap.
template <Role Of>
struct Operand {
    static constexpr Runs runs = Of == Image ? a_runs : b_runs;
    static constexpr AxisName mn_axis = Of == Image ? first_axis : Channel;
    static constexpr int width = runs.width, rows = hf::max(runs.shifted, 1);
    static constexpr bool gathered = runs.gathered, shifted = runs.shifted, has_steps = Of == Image && !Prologue::is_empty;
    static constexpr bool is_halved = Of == Filter && fused::has_glu;  // the shape then has the first half's channels
    static constexpr bool gathers_taps = Of == Image && CHANNELS_OUTER && gathered;
    static constexpr INDEX depth_stride = runs.depth_stride;
    static constexpr Dimension across = Sizes{SIZES}.dimensions[2];
    using Part = Place;
    using Shifted = hf::Shifted<T, width, rows, across.origin & (width - 1), across.image_step, across.tap_step>;
    using Run = hf::Either<shifted, Shifted, hf::Either<gathered, hf::Gather<T, width>, hf::Copy<T, width, has_steps>>>;
    const Shape& shape;

    // Of an axis's fastest digit, as far as the compiler knows it.
    template <AxisName Name>
    HF_DEVICE int radix() const { return DYNAMIC ? 1 : (Name == Pixel ? shape.pixels : shape.window).radix[2].value; }

    // The `Unit` rows at `first + within` of a tile. If the tile lies within one tap, they all share their checks.
    // Rows past the end repeat the last ones, since their sums are never written. Asynchronous copies skip them instead:
    // they pass no cache in the compute unit, so every block would queue for one line of L2.
    template <int TileRows, int Unit>
    HF_DEVICE Place at_row(int first, int within) const {
        if (mn_axis == Window && radix<Window>() % TileRows == 0) return shape.place<Of, mn_axis>(first, within);
        const int count = shape.count<mn_axis>(), wanted = first + (is_halved ? channel_of_column(within) : within);
        const int index = hf::min(wanted, (count - 1) / Unit * Unit);
        Place place = shape.place<Of, mn_axis>(shifted ? unsigned(index) / rows * rows : index);  // so the compiler knows the tap
        if (is_halved) place.offset += half_of_column(within) * shape.place<Of, Channel>(count).offset;
        place.is_skipped = hf::has_async_copy && (DYNAMIC || count % TileRows) && wanted >= count;
        return place;
    }

    // The distance between neighbouring rows in every tile, or 0 if it varies.
    template <int TileRows>
    HF_DEVICE INDEX row_stride() const {
        const int period = DYNAMIC || mn_axis == Pixel || is_halved ? 1 : mn_axis == Window ? radix<Window>() : shape.channels;
        return period % TileRows ? 0 : shape.place<Of, mn_axis>(0, 1).offset - shape.place<Of, mn_axis>(0).offset;
    }

    // At `first + own + more`, where only `own` differs between lanes. Where the shape allows, the depths of a whole stage
    // share their divisions, and so do all lanes. Else those of a stack do.
    HF_DEVICE Place at_depth(int first, int own, int more, int stack) const {
        const int fastest = radix<depth_axis>(), together = hf::min(stack, fastest & -fastest);
        Place place = ONE_TAP_STAGES || fastest % TILE_K == 0
                          ? shape.place<Of, depth_axis>(first, own + more)
                          : shape.place<Of, depth_axis>(first + own + more / together * together, more % together);
        place.index = first + own + more;
        if (gathers_taps) place.offset = 0;
        else if (depth_stride) place.offset = shape.place<Of, depth_axis>(0).offset + (own + !shares_offsets * (first + more)) * depth_stride;
        return place;
    }

    // The rest of that place's offset, which is added once for all lanes. A huge stride could take it out of 32 bits.
    static constexpr bool shares_offsets = depth_stride > 0 && depth_stride < 1 << 16;
    static HF_DEVICE INDEX shared_offset(int depth) { return shares_offsets * depth * depth_stride; }

    HF_DEVICE bool has(const Place& row, const Place& depth) const { return Of != Image || shape.in_image(row, depth); }
    HF_DEVICE bool has_depth(int depth) const {
        return ONE_TAP_STAGES || (!DYNAMIC && !PHASED && shape.count<depth_axis>() % TILE_K == 0) || depth < shape.count<depth_axis>();
    }

    // Starts a run that is not one contiguous piece, if it `exists` in the tile and in the depth.
    template <class Source>
    HF_DEVICE void start(Run& run, Source from, bool exists, const Place& row, const Place& depth) const {
        if constexpr (shifted) {
            run.start(from, [&](int more_columns) { return exists & shape.in_image(row, depth, more_columns); });
        } else if constexpr (gathers_taps) {
            // All lanes have the same depths. Without a scalar unit, each works out one place for the others.
            const int first = hf::min(depth.index, shape.window.count - width);
            const Place own = shape.place<Of, Window>(first + hf::lane() % width);
            HF_UNROLL for (int e = 0; e < width; ++e) {
                Place tap = shape.place<Of, Window>(first + e);
                if (!BUFFERED) tap.offset = hf::shuffle(own.offset, e);
                if (!BUFFERED && TAP_MASKS) tap.taps = hf::shuffle(own.taps, e);
                run.start(e, from, tap.offset, exists & has(row, tap));
            }
        } else {
            // These are neighbouring channels. Only the last run can be short, and it has its first `channels % width`.
            constexpr bool of_channels = (runs.along_mn ? mn_axis : depth_axis) == Channel;
            const INDEX stride = of_channels && Of == Filter ? shape.of<Of>().outer : shape.of<Of>().channel;
            const int channels = of_channels ? shape.channels : shape.window.fastest, room = (runs.along_mn ? row : depth).room;
            HF_UNROLL for (int e = 0; e < width; ++e) {
                const bool has_channel = (ONE_TAP_STAGES && !of_channels) || (!DYNAMIC && e <= (channels - 1) % width) || e < room;
                run.start(e, from, e * stride, exists & has(row, depth) & has_channel);
            }
        }
    }
};
