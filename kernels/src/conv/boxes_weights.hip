// The weight gradient with channels last, where whole boxes of the tensors are copied to LDS.
//
// The product's lines are x's channels at each tap, in slabs of 64, of which each multiplying group takes SLABS. Its
// columns are dy's channels, and its depth is the pixels, one box at a time. SPLITS blocks share a tile's boxes. If there
// are several they leave fp32 partial sums, which `sum_splits` adds in a fixed order.
//
// With GUARDED, boxes overhang dy where x still has elements. The zeros that stand for dy there make a NaN of an
// infinity, so a sum that is a NaN is computed again from the definition.
#include "boxes_ring.h"
#include "definition.h"

// One of the pixels' four axes. Tap j reads x at pixel * step + origin + j * dilation.
struct Axis { int box, tiles, step, origin, dilation, taps; };
using Convolution = definition::Convolution<hf::i64>;

constexpr int tile_slabs = multiplying_groups * SLABS, chunks = (C_PER_GROUP + slab - 1) / slab;
constexpr int all_slabs = TAPS * chunks, slab_tiles = (all_slabs + tile_slabs - 1) / tile_slabs;
constexpr int column_tiles = (K_PER_GROUP + PRODUCT_COLUMNS - 1) / PRODUCT_COLUMNS, panels = (PRODUCT_COLUMNS + slab - 1) / slab;
constexpr int tiles = slab_tiles * column_tiles * GROUPS;
constexpr int panel_bytes = BOX_ROWS * row_bytes, buffer_bytes = (tile_slabs + panels) * panel_bytes;
constexpr int eighths = PRODUCT_COLUMNS / 8, tile_fours = tile_slabs * eighths * hf::bulk::group_threads;

HF_DEVICE Ring<BUFFERS>& ring() { return *reinterpret_cast<Ring<BUFFERS>*>(hf::lds<hf::u8>() + BUFFERS * buffer_bytes); }
HF_DEVICE hf::u8* panel(unsigned number, int which) { return hf::lds<hf::u8>() + number % BUFFERS * buffer_bytes + which * panel_bytes; }

struct Tile {
    int first_slab, k, group;

    HF_DEVICE Tile(unsigned number)
        : first_slab(number % slab_tiles * tile_slabs), k(number / slab_tiles % column_tiles * PRODUCT_COLUMNS),
          group(number / slab_tiles / column_tiles) {}

    HF_DEVICE int slabs() const { return hf::min(tile_slabs, all_slabs - first_slab); }

    // Calls visit(place in dw) for one of the four sums of a thread of a multiplying group (see platform/bulk.h), if
    // the filter has that element.
    template <class Visit>
    HF_DEVICE void locate(int own_slab, int eighth, int thread, int i, Visit visit) const {
        constexpr Convolution::Axes w = Convolution{CONVOLUTION}.w_lengths;
        const int tap = unsigned(first_slab + own_slab) / chunks;
        const int c = (first_slab + own_slab) % chunks * slab + thread / 32 * 16 + thread % 32 / 4 + i / 2 * 8;
        const int own_k = k + 8 * eighth + thread % 4 * 2 + i % 2;
        if (c < C_PER_GROUP && own_k < K_PER_GROUP)
            visit(Convolution::Axes{{group * K_PER_GROUP + own_k, c, tap / int(w.at[4] * w.at[3]),
                                     tap / int(w.at[4]) % int(w.at[3]), tap % int(w.at[4])}});
    }

    static HF_DEVICE hf::i64 offset_of(const Convolution::Axes& at) {
        return Convolution::offset_of(at, Convolution{CONVOLUTION}.w_strides);
    }

    // Returns whether one of the four sums needs `mend`.
    HF_DEVICE bool store(T* dw, int own_slab, int eighth, int thread, const hf::Vec<float, 4>& four) const {
        bool has_nan = false;
        HF_UNROLL for (int i = 0; i < 4; ++i) {
            locate(own_slab, eighth, thread, i, [&](const auto& at) { dw[offset_of(at)] = hf::convert<T>(four[i]); });
            has_nan |= four[i] != four[i];
        }
        return GUARDED && has_nan;
    }

    HF_DEVICE void mend(T* dw, int own_slab, int eighth, int thread, const T* x, const T* dy) const {
        HF_NO_UNROLL for (int i = 0; i < 4; ++i) {
            locate(own_slab, eighth, thread, i, [&](const auto& at) {
                constexpr Convolution convolution{CONVOLUTION};
                const float stored = hf::convert<float>(dw[offset_of(at)]);
                if (stored != stored) dw[offset_of(at)] = hf::convert<T>(float(convolution.weight_sum(x, dy, at)));
            });
        }
    }
};

// Each of the four loaders takes every fourth panel of a buffer, and announces its own bytes.
HF_DEVICE void load_panels(const hf::bulk::TensorMap& x, const hf::bulk::TensorMap& dy, const Tile& tile, int loader,
                           unsigned first_box, unsigned count) {
    constexpr Axis axes[4] = {AXES};
    const int all = panels + tile.slabs();
    HF_NO_UNROLL for (unsigned number = 0; number < count; ++number) {
        Barrier& barrier = ring().fill(number, (all - loader + 3) / 4 * panel_bytes);
        HF_NO_UNROLL for (int which = loader; which < all; which += 4) {
            const bool of_x = which >= panels;
            const unsigned own_slab = tile.first_slab + which - panels;
            Corner corner{{of_x ? int(tile.group * C_PER_GROUP + own_slab % chunks * slab) : tile.group * K_PER_GROUP + tile.k + which * slab}};
            unsigned place = first_box + number, tap = own_slab / chunks;
            HF_UNROLL for (int j = 0; j < 4; ++j) {
                const int pixel = place % axes[j].tiles * axes[j].box;
                corner.at[1 + j] = of_x ? pixel * axes[j].step + axes[j].origin + int(tap % axes[j].taps) * axes[j].dilation : pixel;
                place /= axes[j].tiles, tap /= axes[j].taps;
            }
            hf::bulk::load_box(panel(number, which), of_x ? x : dy, corner, barrier);
        }
    }
}

HF_KERNEL(conv_boxes_weights, threads, HF_TENSOR_MAP x, HF_TENSOR_MAP dy, void* __restrict__ out,
          const T* __restrict__ x_data, const T* __restrict__ dy_data) {
    const int wave = own_wave(), loader = wave - 4 * multiplying_groups;
    if (loader >= 0 && loader < 2 && hf::lane() == 0) hf::bulk::prefetch_map(loader == 0 ? x : dy);
    ring().start(4 * multiplying_groups, 4);
    hf::bulk::publish_lds();
    __syncthreads();

    const Tile tile(blockIdx.x % tiles);
    const unsigned split = blockIdx.x / tiles, count = BOXES / SPLITS + (split < BOXES % SPLITS);
    if (loader >= 0) {
        hf::bulk::give_registers();
        if (hf::lane() == 0) load_panels(x, dy, tile, loader, split * (BOXES / SPLITS) + hf::min<unsigned>(split, BOXES % SPLITS), count);
    } else {
        hf::bulk::take_registers();
        const int own_slab = wave / 4 * SLABS, thread = threadIdx.x % hf::bulk::group_threads;
        GroupSums sums;
        HF_NO_UNROLL for (unsigned number = 0; number < count; ++number) {
            ring().wait(number);
            hf::matrix::open_group_batch();
            HF_UNROLL for (int k = 0; k < BOX_ROWS; k += 16)
                HF_UNROLL for (int set = 0; set < SLABS; ++set)
                    hf::bulk::multiply_rows<T>(sums.at[set], panel(number, panels + own_slab + set) + k * row_bytes,
                                               panel(number, 0) + k * row_bytes, panel_bytes);
            hf::matrix::close_group_batch();
            hf::matrix::wait_group_batches<1>();
            if (number > 0) ring().free(number - 1);
        }
        sums.settle();
        float* partials = static_cast<float*>(out) + 4 * (hf::i64(blockIdx.x) * tile_fours + thread);
        bool spoilt = false;
        HF_UNROLL for (int set = 0; set < SLABS; ++set) {
            if (own_slab + set >= tile.slabs()) continue;
            HF_UNROLL for (int i = 0; i < eighths; ++i) {
                if (SPLITS == 1) spoilt |= tile.store(static_cast<T*>(out), own_slab + set, i, thread, sums.four(set, i));
                else hf::store(partials + 4 * ((own_slab + set) * eighths + i) * hf::bulk::group_threads, sums.four(set, i));
            }
        }
        HF_NO_UNROLL for (int i = 0; spoilt && i < hf::min(SLABS, tile.slabs() - own_slab) * eighths; ++i)
            tile.mend(static_cast<T*>(out), own_slab + i / eighths, i % eighths, thread, x_data, dy_data);
    }
}

#if SPLITS > 1
// TEAMS threads share each four sums.
HF_KERNEL(sum_splits, SUM_THREADS, const float* __restrict__ partials, T* __restrict__ dw, const T* __restrict__ x,
          const T* __restrict__ dy) {
    constexpr int width = SUM_THREADS / TEAMS, turns = (SPLITS + TEAMS - 1) / TEAMS;
    __shared__ hf::Vec<float, 4> shares[SUM_THREADS];
    const unsigned team = threadIdx.x / width, number = blockIdx.x * width + threadIdx.x % width;
    const Tile tile(number / tile_fours);
    const int row = number % tile_fours / hf::bulk::group_threads;
    const bool exists = row / eighths < tile.slabs();
    hf::Vec<float, 4> total{};
    HF_UNROLL for (int turn = 0; turn < turns; ++turn) {
        const int split = turn * TEAMS + team;
        const auto part = hf::load_if<4>(exists && split < SPLITS, partials + 4 * (hf::i64(split) * tiles * tile_fours + number));
        HF_UNROLL for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
    if (TEAMS > 1) {
        shares[threadIdx.x] = total;
        __syncthreads();
        if (team > 0) return;
        HF_UNROLL for (int other = 1; other < TEAMS; ++other)
            HF_UNROLL for (int i = 0; i < 4; ++i) total[i] += shares[other * width + threadIdx.x][i];
    }
    const int thread = number % hf::bulk::group_threads;
    if (exists && tile.store(dw, row / eighths, row % eighths, thread, total))
        tile.mend(dw, row / eighths, row % eighths, thread, x, dy);
}
#endif
