// Merging the states of a block's threads, always in the same order. A state has `State merge(State, State)`.

// A loop over the powers of two below `count`, from the largest down. `count` is one too, and at most a wave.
#if HF_PREFERS_CONSTANT_MASKS
#define FOR_EACH_MASK(mask, count) HF_UNROLL for (int mask = HF_WAVE / 2; mask > 0; mask /= 2) if (mask < (count))
#else
#define FOR_EACH_MASK(mask, count) for (int mask = (count) / 2; mask > 0; mask /= 2)
#endif

// Merges each group of `lanes` neighbouring threads, a power of two, and gives all of them the result.
// `lds` holds one state per wave, and is used only by groups wider than a wave.
template <class State>
HF_DEVICE State merge_lanes(State state, int lanes, State* lds) {
    FOR_EACH_MASK(mask, hf::min(lanes, HF_WAVE)) state = merge(state, hf::shuffle_xor(state, mask));
    if (lanes <= HF_WAVE) return state;
    const int waves = lanes / HF_WAVE;
    if (hf::lane() == 0) lds[hf::wave()] = state;
    __syncthreads();
    state = lds[(hf::wave() & -waves) + (hf::lane() & (waves - 1))];
    FOR_EACH_MASK(mask, waves) state = merge(state, hf::shuffle_xor(state, mask));
    return state;
}

// Merges the rows of a table in LDS into its first. The whole block calls it after filling the table.
template <class State>
HF_DEVICE void merge_table(State* table, int rows, int width) {
    __syncthreads();
    HF_NO_UNROLL while (rows > 1) {
        const int kept = (rows + 1) / 2;
        HF_NO_UNROLL for (int i = threadIdx.x; i < (rows - kept) * width; i += blockDim.x)
            table[i] = merge(table[i], table[i + kept * width]);
        __syncthreads();
        rows = kept;
    }
}

// A thread's part of such a table, aligned so that it is written in wide accesses.
template <class State, int Count>
struct alignas(sizeof(State) * Count % 16 ? alignof(State) : 16) States {
    State at[Count];
};

// One thread's merge of `term(i)` for every `step`th i from `first` to below `count`, with several loads in flight.
template <class State, class Term>
HF_DEVICE State merge_terms(Index first, Index count, int step, Term term) {
    State state{};
    HF_NO_UNROLL for (Index i = first; i < count; i += 4 * step) {
        State parts[4] = {};
        HF_UNROLL for (int u = 0; u < 4; ++u)
            if (i + u * step < count) parts[u] = term(i + u * step);
        state = merge(state, merge(merge(parts[0], parts[1]), merge(parts[2], parts[3])));
    }
    return state;
}
