// Each channel is a column, and an item is a row. A block is `across` threads side by side, each with a vector of
// columns, times as many lanes down the rows as fit.

// Channels last, or per activation. Rows that are not a whole number of vectors are read several at a time, as one
// longer row, and then there are more columns than channels.
struct ColumnShape {
    Index columns, items, row_stride;
    Length channels;

    HF_DEVICE Offsets<3> column(Index i) const { return {{i, i, i}}; }
    HF_DEVICE Offsets<3> row(Index i) const { return {{i * row_stride, i * row_stride, i * row_stride}}; }
};

// Any strides at all, one element at a time.
struct StridedShape {
    Index columns, items;
    Length channels;
    Axes<4, 3> kept, reduced;

    HF_DEVICE Offsets<3> column(Index i) const { return kept.locate(i); }
    HF_DEVICE Offsets<3> row(Index i) const { return reduced.locate(i); }
};

template <int Count, class Shape>
struct ColumnWalk {
    static constexpr int channels = Count, elements = Count;
    const Shape& shape;
    Index column;

    HF_DEVICE Place<Count> at(Index item) const {
        auto offsets = shape.row(item);
        HF_UNROLL for (int t = 0; t < 3; ++t) offsets.in[t] += shape.column(column).in[t];
        return Place<Count>::of(offsets);
    }
};

// Merges `rows` rows of partial sums, for `width` columns from `first` on, into the start of LDS.
HF_DEVICE void merge_partial_rows(const Sums* partials, Index rows, Length channels, Index first, int width) {
    Sums* table = hf::lds<Sums>();
    const int lanes = hf::max<int>(blockDim.x / width, 1);
    HF_NO_UNROLL for (int i = threadIdx.x; i < lanes * width; i += blockDim.x) {
        const Index channel = channels.remainder(first + i % width);
        const auto partial = [&](Index row) { return partials[row * channels.value + channel]; };
        table[i] = merge_terms<Sums>(i / width, rows, lanes, partial);
    }
    merge_table(table, hf::min<Index>(lanes, rows), width);
}

// LDS holds a table of every thread's sums, and after it a line for each column.
template <int Count, class Shape>
HF_DEVICE void normalise_columns(const Job& job, const Shape& shape, const Pass& pass) {
    const int threads = block_threads(), across = STATIC ? ACROSS : pass.across, width = across * Count;
    const bool sums_slice = has_sums && !(SPLIT && pass.partials_in), sliced = SPLIT || !has_sums;
    const Index tiles = hf::ceil_div<Index>(shape.columns, width), number = block_number() / tiles;
    if (number >= pass.slices) return;
    // The second launch starts where the first ended, on data that is still in L2.
    const Index slice_number = has_sums && !sums_slice ? pass.slices - 1 - number : number;
    const Index first = (block_number() - number * tiles) * width, begin = sliced ? slice_number * pass.per_slice : 0;
    const Index end = sliced ? hf::min(begin + pass.per_slice, shape.items) : shape.items;
    const int position = threadIdx.x % across, lanes = threads / across;
    const Index column = first + position * Count;
    const bool active = column < shape.columns, applies = !SPLIT || pass.applies;
    Slice<ColumnWalk<Count, Shape>> slice{
        job.data, {shape, active ? column : 0}, begin, end, int(threadIdx.x / across), lanes, active};

    Line mine[Count];
    Sums* table = hf::lds<Sums>();
    if (sums_slice) {
        slice.template load_to_sum<Sums>(0);
        HF_UNROLL for (int e = 0; e < Count; ++e) mine[e] = job.parameters.line_to_sum(shape.channels.remainder(column + e));
        hf::lds<States<Sums, Count>>()[threadIdx.x] = slice.template sum<Sums>(mine);
        if (applies) slice.template load_to_apply<true>(slice.batches() - 1);
        merge_table(table, lanes, width);
    } else {
        slice.load_to_apply(slice.batches() - 1);
        if (has_sums) merge_partial_rows(job.partials_in, pass.partials_in, shape.channels, first, width);
    }
    Line* lines = hf::lds<Line>() + (has_sums ? hf::ceil_div(threads * Count * sizeof(Sums), sizeof(Line)) : 0);
    HF_NO_UNROLL for (int i = threadIdx.x; i < width && first + i < shape.columns; i += threads) {
        const bool writes = slice_number == 0 && first + i < shape.channels.value;
        const int place = i % Count * across + i / Count;  // a thread's lines lie apart, which spares bank conflicts
        const Sums sums = has_sums ? table[i] : Sums{};
        if (applies) lines[place] = job.parameters.line(shape.channels.remainder(first + i), sums, writes);
        else job.partials_out[slice_number * shape.columns + first + i] = sums;
    }
    if (!applies) return;
    __syncthreads();
    HF_UNROLL for (int e = 0; e < Count; ++e) mine[e] = lines[e * across + position];
    slice.apply(mine);
}
