// The weight gradient with channels last, as a view for tile/tma.h.
//
// The product's M is x's channels at each tap, in panels of 64, of which each multiplying group takes PANELS. Its columns
// are dy's channels, and its depth is the pixels, one box at a time. SPLITS blocks share a tile's boxes. If there are
// several they leave fp32 partial sums, which `sum_splits` adds.
//
// With GUARDED, boxes overhang dy where x still has elements. The zeros that stand for dy there make a NaN of an
// infinity, so a sum that is a NaN is computed again from the definition.
#include "tile/split_k.h"
#include "tile/tma.h"
#include "definition.h"

// One of the pixels' four axes. Tap j reads x at pixel * step + origin + j * dilation.
struct Axis { int box, tiles, step, origin, dilation, taps; };
using Convolution = Definition<hf::i64>;

constexpr int x_panels = multiplying_groups * PANELS, chunks = (C_PER_GROUP + panel_width - 1) / panel_width;
constexpr int all_panels = TAPS * chunks, panel_tiles = (all_panels + x_panels - 1) / x_panels;
constexpr int column_tiles = (K_PER_GROUP + PRODUCT_COLUMNS - 1) / PRODUCT_COLUMNS;
constexpr int dy_panels = (PRODUCT_COLUMNS + panel_width - 1) / panel_width, tiles = panel_tiles * column_tiles * GROUPS;
constexpr int panel_bytes = BOX_ROWS * row_bytes, buffer_bytes = (x_panels + dy_panels) * panel_bytes;
constexpr int tile_fours = x_panels * eighths * group_threads;

HF_DEVICE Ring<BUFFERS>& ring() { return *reinterpret_cast<Ring<BUFFERS>*>(hf::lds<hf::u8>() + BUFFERS * buffer_bytes); }
HF_DEVICE hf::u8* panel(unsigned number, int which) { return hf::lds<hf::u8>() + number % BUFFERS * buffer_bytes + which * panel_bytes; }

struct Tile {
    int first_panel, k, group;

    HF_DEVICE Tile(unsigned number)
        : first_panel(number % panel_tiles * x_panels), k(number / panel_tiles % column_tiles * PRODUCT_COLUMNS),
          group(number / panel_tiles / column_tiles) {}

    HF_DEVICE int panels() const { return hf::min(x_panels, all_panels - first_panel); }

    // Calls visit(place in dw) for one of the four sums of a thread of a multiplying group (see platform/tma.h), if
    // the filter has that element.
    template <class Visit>
    HF_DEVICE void locate(int own_panel, int eighth, int thread, int i, Visit visit) const {
        constexpr Convolution::Axes w = Convolution{CONVOLUTION}.w_lengths;
        const int tap = unsigned(first_panel + own_panel) / chunks;
        const int c = (first_panel + own_panel) % chunks * panel_width + thread / 32 * 16 + thread % 32 / 4 + i / 2 * 8;
        const int own_k = k + 8 * eighth + thread % 4 * 2 + i % 2;
        if (c < C_PER_GROUP && own_k < K_PER_GROUP)
            visit(Convolution::Axes{{group * K_PER_GROUP + own_k, c, tap / int(w.at[4] * w.at[3]),
                                     tap / int(w.at[4]) % int(w.at[3]), tap % int(w.at[4])}});
    }

    static HF_DEVICE hf::i64 offset_of(const Convolution::Axes& at) {
        return Convolution::offset_of(at, Convolution{CONVOLUTION}.w_strides);
    }

    // Returns whether one of the four sums needs `mend`.
    HF_DEVICE bool store(T* dw, int own_panel, int eighth, int thread, const hf::Vec<float, 4>& four) const {
        bool has_nan = false;
        HF_UNROLL for (int i = 0; i < 4; ++i) {
            locate(own_panel, eighth, thread, i, [&](const auto& at) { dw[offset_of(at)] = hf::convert<T>(four[i]); });
            has_nan |= four[i] != four[i];
        }
        return GUARDED && has_nan;
    }

    HF_DEVICE void mend(T* dw, int own_panel, int eighth, int thread, const T* x, const T* dy) const {
        HF_NO_UNROLL for (int i = 0; i < 4; ++i) {
            locate(own_panel, eighth, thread, i, [&](const auto& at) {
                constexpr Convolution convolution{CONVOLUTION};
                const float stored = hf::convert<float>(dw[offset_of(at)]);
                if (stored != stored) dw[offset_of(at)] = hf::convert<T>(float(convolution.weight_sum(x, dy, at)));
            });
        }
    }
};

// Each of the four loaders takes every fourth panel of a buffer, and announces its own bytes.
HF_DEVICE void load_panels(const TensorMap& x, const TensorMap& dy, const Tile& tile, int loader,
                           unsigned first_box, unsigned count) {
    constexpr Axis axes[4] = {AXES};
    const int all = dy_panels + tile.panels();
    HF_NO_UNROLL for (unsigned number = 0; number < count; ++number) {
        Barrier& barrier = ring().acquire(number, (all - loader + 3) / 4 * panel_bytes);
        HF_NO_UNROLL for (int which = loader; which < all; which += 4) {
            const bool of_x = which >= dy_panels;
            const unsigned own_panel = tile.first_panel + which - dy_panels;
            Corner corner{{of_x ? int(tile.group * C_PER_GROUP + own_panel % chunks * panel_width)
                               : tile.group * K_PER_GROUP + tile.k + which * panel_width}};
            unsigned place = first_box + number, tap = own_panel / chunks;
            HF_UNROLL for (int j = 0; j < 4; ++j) {
                const int pixel = place % axes[j].tiles * axes[j].box;
                corner.at[1 + j] = of_x ? pixel * axes[j].step + axes[j].origin + int(tap % axes[j].taps) * axes[j].dilation : pixel;
                place /= axes[j].tiles, tap /= axes[j].taps;
            }
            hf::tma::load_box(panel(number, which), of_x ? x : dy, corner, barrier);
        }
    }
}

HF_KERNEL(conv_boxes_weights, threads, HF_TENSOR_MAP x, HF_TENSOR_MAP dy, void* __restrict__ out,
          const T* __restrict__ x_data, const T* __restrict__ dy_data) {
    const int wave = own_wave(), loader = wave - 4 * multiplying_groups;
    if (loader >= 0 && loader < 2 && hf::lane() == 0) hf::tma::prefetch_map(loader == 0 ? x : dy);
    ring().start(4 * multiplying_groups, 4);
    hf::tma::publish_lds();
    __syncthreads();

    const Tile tile(blockIdx.x % tiles);
    const unsigned split = blockIdx.x / tiles, count = BOXES / SPLITS + (split < BOXES % SPLITS);
    if (loader >= 0) {
        hf::tma::give_registers();
        if (hf::lane() == 0) load_panels(x, dy, tile, loader, split * (BOXES / SPLITS) + hf::min<unsigned>(split, BOXES % SPLITS), count);
    } else {
        hf::tma::take_registers();
        const int own_panel = wave / 4 * PANELS, thread = threadIdx.x % group_threads;
        GroupSums sums;
        HF_NO_UNROLL for (unsigned number = 0; number < count; ++number) {
            ring().wait(number);
            sums.multiply<BOX_ROWS>([&](int set, int k) { return panel(number, dy_panels + own_panel + set) + k * row_bytes; },
                                    [&](int k) { return panel(number, 0) + k * row_bytes; }, panel_bytes);
            if (number > 0) ring().release(number - 1);
        }
        sums.settle();
        float* partials = static_cast<float*>(out) + 4 * (hf::i64(blockIdx.x) * tile_fours + thread);
        bool spoilt = false;
        HF_UNROLL for (int set = 0; set < PANELS; ++set) {
            if (own_panel + set >= tile.panels()) continue;
            HF_UNROLL for (int i = 0; i < eighths; ++i) {
                if (SPLITS == 1) spoilt |= tile.store(static_cast<T*>(out), own_panel + set, i, thread, sums.four(set, i));
                else hf::store(partials + 4 * ((own_panel + set) * eighths + i) * group_threads, sums.four(set, i));
            }
        }
        HF_NO_UNROLL for (int i = 0; spoilt && i < hf::min(PANELS, tile.panels() - own_panel) * eighths; ++i)
            tile.mend(static_cast<T*>(out), own_panel + i / eighths, i % eighths, thread, x_data, dy_data);
    }
}

#if SPLITS > 1
// TEAMS threads share each four sums.
HF_KERNEL(sum_splits, SUM_THREADS, const float* __restrict__ partials, T* __restrict__ dw, const T* __restrict__ x,
          const T* __restrict__ dy) {
    const SplitSum<SUM_THREADS, 4, hf::ceil_div(SPLITS, TEAMS), (TEAMS > 1)> sum(blockIdx.x, TEAMS);
    const unsigned number = sum.item, row = number % tile_fours / group_threads, thread = number % group_threads;
    const Tile tile(number / tile_fours);
    const bool exists = int(row / eighths) < tile.panels();
    sum.run(partials + 4 * hf::i64(exists ? number : 0), 4 * hf::i64(tiles) * tile_fours, SPLITS, exists, [&](auto total) {
        if (tile.store(dw, row / eighths, row % eighths, thread, total)) tile.mend(dw, row / eighths, row % eighths, thread, x, dy);
    });
}
#endif
