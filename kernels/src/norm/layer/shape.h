// A layer norm's shape, and how a block's threads share it. solvers/norm/layer/launches.py writes it.
//
// A row is the elements that share a statistic, and an item is one access: VECTOR elements of one row or, with
// ROWS_INNER, one element of each of VECTOR neighbouring rows. A team of threads, its lanes, shares the items of those
// rows. It holds one chunk of them in registers, UNROLL to a lane, and without CHUNKED that is all of them.
// A tile is the rows of all a block's teams.

constexpr int item_rows = ROWS_INNER ? VECTOR : 1, item_parameters = VECTOR / item_rows;

// Some bits of the thread's number, which tell the threads that are summed together apart.
struct ThreadBits {
    int low, count;

    HF_DEVICE int of_this_thread() const { return threadIdx.x >> low & ((1 << count) - 1); }
};

// STRIDES is 1 if x, the output and dy have the same strides, and else 3.
struct Shape {
    Index row_vectors, tiles, count, items, chunks;
    Index lane_bits, team_bits, table_length;
    Axes<KEPT_AXES, STRIDES> kept;
    Axes<REDUCED_AXES, STRIDES> reduced;

    // Neighbouring threads read neighbouring memory.
    HF_DEVICE ThreadBits lanes() const { return {ROWS_INNER ? int(team_bits) : 0, int(lane_bits)}; }
    HF_DEVICE ThreadBits teams() const { return {ROWS_INNER ? 0 : int(lane_bits), int(team_bits)}; }
    HF_DEVICE Index chunk_count() const { return CHUNKED ? chunks : 1; }

    // The sum over the threads whose numbers differ only in `bits`, in all of them. The whole block calls it.
    // Between waves it goes through LDS: a table of `table_length` numbers with each wave's sums, and then the totals.
    template <int Count>
    HF_DEVICE hf::Vec<Acc, Count> sum_over(ThreadBits bits, hf::Vec<Acc, Count> own) const {
        using Sums = hf::Vec<Acc, Count>;
        const int high = bits.low + bits.count, wave_bits = HF_WAVE == 64 ? 6 : 5;
        HF_UNROLL for (int bit = 0; bit < wave_bits; ++bit) {
            if (bit < bits.low || bit >= high) continue;
            const Sums other = hf::shuffle_xor(own, 1 << bit);
            HF_UNROLL for (int i = 0; i < Count; ++i) own[i] += other[i];
        }
        const int first_across_waves = hf::max(bits.low, wave_bits);
        if (high <= first_across_waves) return own;

        const ThreadBits waves{first_across_waves, high - first_across_waves};
        const int results = block_threads() >> bits.count;
        const int result = (threadIdx.x >> high << bits.low) + ThreadBits{0, bits.low}.of_this_thread();
        Acc *table = hf::lds<Acc>(), *totals = table + table_length;
        if (ThreadBits{bits.low, first_across_waves - bits.low}.of_this_thread() == 0)
            reinterpret_cast<Sums*>(table)[waves.of_this_thread() * results + result] = own;
        __syncthreads();
        HF_NO_UNROLL for (int i = threadIdx.x; i < results * Count; i += block_threads()) {
            Acc total = 0;
            for (int wave = 0; wave < 1 << waves.count; ++wave) total += table[wave * results * Count + i];
            totals[i] = total;
        }
        __syncthreads();
        return reinterpret_cast<const Sums*>(totals)[result];
    }
};
