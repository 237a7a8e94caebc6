// The loader, the pipeline and the writer that use Hopper's TMA (platform/tma.h).
//
// A block has two groups of four waves that multiply, and four loading waves, each of which has one thread that copies
// whole boxes. They meet at the barriers of each buffer, so that neither waits for the whole block.
#include "platform/tma.h"
#include "steps/epilogue.h"
#include "product.h"
#include "schedule.h"

using hf::tma::Barrier;
using hf::tma::Corner;
using hf::tma::group_threads;
using hf::tma::row_bytes;
using hf::tma::TensorMap;

constexpr int multiplying_groups = 2, threads = (multiplying_groups + 1) * group_threads;
constexpr int panel_width = 64;  // the channels of one row in LDS, and the M of one matrix instruction
constexpr int eighths = PRODUCT_COLUMNS / 8;

// Buffers that are loaded in turn. Both sides count the loads, and name a buffer by that number.
template <int Buffers>
struct Ring {
    Barrier full[Buffers], empty[Buffers];

    HF_DEVICE void start(int reading_waves) {
        for (int i = threadIdx.x; i < Buffers; i += threads) full[i].start(1), empty[i].start(reading_waves);
    }

    // Waits until the buffer is empty. Its loads then count their bytes on the barrier that this returns.
    HF_DEVICE Barrier& acquire(unsigned number, int bytes) {
        empty[number % Buffers].wait(number / Buffers % 2 ^ 1);
        full[number % Buffers].arrive_expecting(bytes);
        return full[number % Buffers];
    }

    HF_DEVICE void wait(unsigned number) { full[number % Buffers].wait(number / Buffers % 2); }

    HF_DEVICE void release(unsigned number) {
        if (hf::lane() == 0) empty[number % Buffers].arrive();
    }
};

// A group's sums: PANELS sets of 64 by PRODUCT_COLUMNS.
struct GroupSums : Accumulators<1, PANELS, PRODUCT_COLUMNS / 2, true> {
    // Queues a stage. first(set, k) and second(k) are where its operands start at a depth.
    template <int Depth, class First, class Second>
    HF_DEVICE void multiply(First first, Second second, int panel_bytes) {
        queue_batch([&] {
            HF_UNROLL for (int k = 0; k < Depth; k += 16)
                HF_UNROLL for (int set = 0; set < PANELS; ++set)
                    hf::tma::multiply_rows<T>(sums[0][set], first(set, k), second(k), panel_bytes);
        });
    }

    HF_DEVICE hf::Vec<float, 4> four(int set, int eighth) const {
        const float* at = sums[0][set] + 4 * eighth;
        return {{at[0], at[1], at[2], at[3]}};
    }
};

// Each panel of a tile leaves through one of the group's `Slots` in LDS, from `SlotsAt` on, while the next tile loads.
// The store steps read so many `Inputs`, such as a residual. A box of `BoxBytes` of each arrives in the same slot, and
// the panel takes the place of the first.
template <int Slots, int SlotsAt, int BoxBytes, int Inputs>
struct TmaWriter {
    static constexpr int panel_bytes = PRODUCT_COLUMNS * row_bytes, slot_bytes = (Inputs ? Inputs : 1) * panel_bytes;
    const TensorMap& result;
    const TensorMap* const* inputs;
    Barrier (*arrivals)[Slots];
    int group;
    unsigned written = 0;

    HF_DEVICE bool leads() const { return threadIdx.x % group_threads == 0; }
    HF_DEVICE hf::u8* slot(int set) const { return hf::lds<hf::u8>() + SlotsAt + (group * Slots + set % Slots) * slot_bytes; }

    HF_DEVICE void load_inputs(int set, const Corner& corner) const {
        Barrier& barrier = arrivals[group][set % Slots];
        barrier.arrive_expecting(Inputs * BoxBytes);
        HF_UNROLL for (int n = 0; n < Inputs; ++n) hf::tma::load_box(slot(set) + n * panel_bytes, *inputs[n], corner, barrier);
    }

    template <class CornerOf>
    HF_DEVICE void begin_tile(CornerOf corner_of) const {
        if (!Inputs || !leads()) return;
        hf::tma::wait_stores<0>();
        HF_UNROLL for (int set = 0; set < PANELS; ++set) {
            if (set < Slots) load_inputs(set, corner_of(set));
            HF_UNROLL for (int n = 0; n < Inputs * (set >= Slots); ++n) hf::tma::prefetch_box(*inputs[n], corner_of(set));
        }
    }

    // finished(i, inputs) gives this lane's four outputs in the i-th eight columns. change(rows) comes last.
    template <class Finished, class Change>
    HF_DEVICE void write(int set, const Corner& corner, Finished finished, Change change) {
        if (leads() && (!Inputs || set >= Slots)) {
            hf::tma::wait_stores<Slots - 1>();
            if (Inputs) load_inputs(set, corner);
        }
        if (Inputs) arrivals[group][set % Slots].wait(written++ / Slots % 2);
        else hf::tma::sync_group(group);
        hf::sync_wave();

        const int column = hf::lane() % 8, piece = hf::wave() % 4 * 2 + hf::lane() / 8 % 2;
        hf::u8* rows = slot(set) + column * row_bytes + (piece ^ column) * 16;
        constexpr int together = 4;
        HF_UNROLL for (int first = 0; first < eighths; first += together) {
            hf::Vec<T, 4> given[together][Inputs + 1] = {};
            HF_UNROLL for (int i = first; i < hf::min(first + together, eighths); ++i)
                HF_UNROLL for (int n = 0; n < Inputs; ++n) given[i - first][n] = hf::tma::load_columns<T>(rows + n * panel_bytes + i * 8 * row_bytes);
            HF_UNROLL for (int i = first; i < hf::min(first + together, eighths); ++i)
                hf::tma::store_columns(rows + i * 8 * row_bytes, finished(i, given[i - first]));
        }
        change(slot(set));
        hf::tma::publish_lds();
        hf::tma::sync_group(group);
        if (leads()) hf::tma::store_box(slot(set), result, corner);
    }
};
