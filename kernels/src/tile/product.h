// A wave's share of a block's matrix product: `Layers` separate sets of Rows x Columns tiles of sums.
#include "platform/matrix_group.h"
#include "lds_tile.h"

// A lane's fp32 sums. With `Grouped`, four waves add to them as one while they go on (platform/matrix_group.h).
template <int Layers, int Rows, int Count, bool Grouped>
struct Accumulators {
    float sums[Layers][Rows][Count];

    HF_DEVICE Accumulators() {
        for_each([](float& sum) { sum = 0; });
        if constexpr (Grouped) for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    // Once this returns, the steps so far have finished reading LDS and their sums may be read.
    HF_DEVICE void settle() {
        if constexpr (Grouped) hf::matrix::wait_group_batches<0>();
        if constexpr (Grouped || !hf::has_async_copy) for_each([](float& sum) { hf::matrix::pin(sum); });
    }

    template <class Action>
    HF_DEVICE void for_each(Action action) {
        HF_UNROLL for (int layer = 0; layer < Layers; ++layer)
            HF_UNROLL for (int row = 0; row < Rows; ++row)
                HF_UNROLL for (int r = 0; r < Count; ++r) action(sums[layer][row][r]);
    }
};

// Queues a stage's grouped steps, and waits only for the stage before.
template <class Steps>
HF_DEVICE void queue_batch(Steps steps) {
    hf::matrix::open_group_batch();
    steps();
    hf::matrix::close_group_batch();
    hf::matrix::wait_group_batches<1>();
}

struct NeverSlides {
    HF_DEVICE bool operator()(int) const { return false; }
};

// `Sharing` is how many consecutive waves have the same rows of the second operand. `Math` and `Alternating` are
// described in platform/matrix.h.
template <class Elem, int Layers, int Rows, int Columns, bool FirstMnMajor, class SecondTile, int Sharing, int Math,
          bool Alternating = false, class Kind = hf::matrix::KindOf<Elem, Math>,
          bool Grouped = hf::matrix::has_group_product && Sharing % 4 == 0 &&
                         (hf::is_half<Elem> || (hf::same<Kind, hf::matrix::tf32> && !SecondTile::mn_major))>
struct Product : Accumulators<Layers, Rows, Columns * hf::matrix::results, Grouped> {
    using Op = hf::matrix::TileOp<Kind, FirstMnMajor, SecondTile::mn_major, Alternating>;
    using FirstFragment = typename Op::template Fragment<hf::matrix::First>;
    using SecondFragment = typename Op::template Fragment<hf::matrix::Second>;
    static constexpr int rows = Rows, columns = Columns, results = hf::matrix::results, reads_ahead = Op::reads_ahead;
    static constexpr bool is_grouped = Grouped;

    // Step `i` of a stage's `Steps`, each of which adds Op::depth deep to the layer `layer(i)`.
    //
    // first(i, row, mn, depth) is an address in that row's fragment of the first operand. If `slides(i)`, each row but
    // the last has the fragment that the next row had in the step before. The second operand is `tile`, from `mn` on.
    // With Op::reads_ahead, a step multiplies what the one before has read, so a stage has one more call, with i = Steps.
    // Or i = Steps + 1 does that along with the next stage's step 0.
    template <int Steps, class Layer, class At, class Slides = NeverSlides>
    HF_DEVICE void step(int i, Layer layer, At first, const Elem* tile, int mn, Slides slides = {}) {
        using namespace hf::matrix;
        const int multiplied = hf::min(i, Steps) - 1;
        if (i > Steps) i = 0;
        const auto read_second = [&](int column) {
            return Op::template load<Second>(
                [&](int j, int k) { return SecondTile::in_fragment(tile, mn, column, i * Op::depth, j, k); });
        };
        const auto read_first = [&](int step) {
            HF_UNROLL for (int row = 0; row < Rows; ++row) {
                if (row + 1 < Rows && slides(step)) firsts.at[row] = firsts.at[row + 1];
                else firsts.at[row] = Op::template load<First>([&](int j, int k) { return first(step, row, j, k); });
            }
        };
        if constexpr (Grouped) {
            // With registers for three steps' fragments, the next step's are read before the wait for the last step.
            constexpr bool early = hf::is_half<Elem> && (Rows < 4 || !hf::same<Slides, NeverSlides>);
            if (!early || i == 0) read_first(i);
            open_group_batch();
            HF_UNROLL for (int row = 0; row < Rows; ++row)
                group_multiply<Kind, SecondTile, Columns * 16>(this->sums[layer(i)][row], firsts.at[row], tile, mn, i * Op::depth);
            close_group_batch();
            if (early && i + 1 < Steps) read_first(i + 1);
            wait_group_batches<1>();
        } else if constexpr (Op::reads_ahead) {
            const Firsts before = firsts;
            if (i < Steps) read_first(i);
            HF_UNROLL for (int column = 0; column < Columns; ++column) {
                SecondFragment second;
                if (i < Steps) second = read_second(column);
                hf::keep_order();
                if (multiplied >= 0) multiply_column(layer(multiplied), column, before.at, read_seconds[column]);
                hf::keep_order();
                if (i < Steps) read_seconds[column] = second;
            }
        } else {
            read_first(i);
            HF_UNROLL for (int column = 0; column < Columns; ++column)
                multiply_column(layer(i), column, firsts.at, read_second(column));
            hf::keep_order();
        }
    }

    // If `Grouped`: a step that takes the first operand from LDS too, where floats must be K-major, and does not wait.
    // The four waves' fragments in row r start at `first_mn + 64 r`.
    template <class FirstTile>
    HF_DEVICE void queue_step(const Elem* first_tile, int first_mn, const Elem* tile, int mn, int depth) {
        HF_UNROLL for (int row = 0; row < Rows; ++row)
            hf::matrix::group_multiply<Kind, SecondTile, Columns * 16>(
                this->sums[0][row], hf::matrix::GroupRows<FirstTile>{first_tile, first_mn + 64 * row}, tile, mn, depth);
    }

private:
    struct Firsts { FirstFragment at[Rows]; } firsts;
    SecondFragment read_seconds[Op::reads_ahead ? Columns : 1];

    HF_DEVICE void multiply_column(int layer, int column, const FirstFragment* firsts, const SecondFragment& second) {
        HF_UNROLL for (int row = 0; row < Rows; ++row) Op::multiply(this->sums[layer][row] + column * results, firsts[row], second);
    }
};
