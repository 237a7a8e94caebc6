// A wave's share of a block's matrix product: `Layers` separate sets of Rows x Columns tiles of sums.
#include "platform/matrix_group.h"
#include "lds_tile.h"

// `Sharing` is how many consecutive waves have the same second lines.
template <class Elem, int Layers, int Rows, int Columns, bool FirstLineMajor, class SecondTile, int Sharing>
struct Product {
    using Op = hf::matrix::TileOp<Elem, FirstLineMajor, SecondTile::line_major>;
    static constexpr int rows = Rows, columns = Columns, results = hf::matrix::results;
    static constexpr bool grouped = hf::matrix::has_group_product && hf::is_half<Elem> && Sharing % 4 == 0;

    float sums[Layers][Rows][Columns * results];

    HF_DEVICE Product() {
        for_each([](float& sum) { sum = 0; });
        if constexpr (grouped) for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    // Adds Op::depth deep to a layer. first(row, line, depth) is an address in that row's fragment of the first
    // operand. The second operand is `tile`, from `line` and `depth` on.
    template <class At>
    HF_DEVICE void step(int layer, At first, const Elem* tile, int line, int depth) {
        using namespace hf::matrix;
        typename Op::template Fragment<First> firsts[Rows];
        HF_UNROLL for (int row = 0; row < Rows; ++row)
            firsts[row] = Op::template load<First>([&](int i, int k) { return first(row, i, k); });
        if constexpr (grouped) {
            open_group_batch();
            HF_UNROLL for (int row = 0; row < Rows; ++row)
                group_multiply<Elem, SecondTile, Columns * 16>(sums[layer][row], firsts[row], tile, line, depth);
            close_group_batch();
            wait_group_batches<1>();
        } else {
            const Elem* own = tile + SecondTile::index(0, 0, line, 0);
            HF_UNROLL for (int column = 0; column < Columns; ++column) {
                const auto second = Op::template load<Second>(
                    [&](int j, int k) { return own + SecondTile::index(j, k, column * 16, depth); });
                HF_UNROLL for (int row = 0; row < Rows; ++row)
                    Op::multiply(sums[layer][row] + column * results, firsts[row], second);
            }
            end_step();
        }
    }

    // A grouped step that takes the first operand from LDS too, and does not wait. Row r of the group's four waves is
    // the 64 lines from `first_line + 64 r` on.
    template <class FirstTile>
    HF_DEVICE void queue_step(const Elem* first_tile, int first_line, const Elem* tile, int line, int depth) {
        HF_UNROLL for (int row = 0; row < Rows; ++row)
            hf::matrix::group_multiply<Elem, SecondTile, Columns * 16>(
                sums[0][row], hf::matrix::GroupLines<FirstTile>{first_tile, first_line + 64 * row}, tile, line, depth);
    }

    // Once this returns, the steps so far have finished reading LDS and their sums may be read.
    HF_DEVICE void settle() {
        if constexpr (grouped) hf::matrix::wait_group_batches<0>();
        if constexpr (grouped || !hf::has_async_copy) for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    template <class Action>
    HF_DEVICE void for_each(Action action) {
        HF_UNROLL for (int layer = 0; layer < Layers; ++layer)
            HF_UNROLL for (int row = 0; row < Rows; ++row)
                HF_UNROLL for (int r = 0; r < Columns * results; ++r) action(sums[layer][row][r]);
    }
};

// The main loop: `count` stages pass through `Stages` buffers, each loaded while earlier ones are multiplied.
//
// start(stage, buffer) and finish(buffer) move a stage's operands (see platform/async_copy.h), and
// step(buffer, i) multiplies part i < Steps of a buffer. Afterwards LDS is free for other uses.
// With `Queued`, the steps are `queue_step`s, and those of one stage still run while the next stage's are queued.
template <int Stages, int Steps, bool Queued = false, class Sums, class Start, class Finish, class Step>
HF_DEVICE void run_pipeline(Sums& product, int count, Start start, Finish finish, Step step) {
    HF_NO_UNROLL for (int stage = 0; stage < Stages - 1; ++stage) {
        if (stage < count) start(stage, stage), finish(stage);
        hf::commit_copies();
    }
    int reading = 0, writing = Stages - 1;
    HF_NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        const bool more = stage + Stages - 1 < count;
        hf::wait_copies<Stages - 2>();
        __syncthreads();
        if constexpr (Queued) {
            hf::matrix::open_group_batch();
            HF_UNROLL for (int i = 0; i < Steps; ++i) step(reading, i);
            hf::matrix::close_group_batch();
            hf::matrix::wait_group_batches<1>();
            __syncthreads();
            if (more) start(stage + Stages - 1, writing);
            hf::commit_copies();
            if (more) finish(writing);
        } else {
            // The first step goes ahead of the loads, so that the matrix cores work while addresses are computed.
            step(reading, 0);
            if (more) start(stage + Stages - 1, writing);
            hf::commit_copies();
            HF_UNROLL for (int i = 1; i < Steps; ++i) step(reading, i);
            if constexpr (!Sums::grouped) product.settle();
            if (more) finish(writing);
            if constexpr (Sums::grouped) product.settle();
        }
        writing = reading;
        reading = reading + 1 == Stages ? 0 : reading + 1;
    }
    if constexpr (Queued) product.settle();
    __syncthreads();
}
