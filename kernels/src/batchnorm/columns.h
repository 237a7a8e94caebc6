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

constexpr int in_x = 0, in_out = 1, in_dy = 2;

// Merges `rows` rows of partial sums, for `width` columns from `first` on, into the start of LDS.
HF_DEVICE void merge_partial_rows(const Sums* partials, Index rows, Length channels, Index first, int width) {
    Sums* table = hf::lds<Sums>();
    const int lanes = hf::max<int>(blockDim.x / width, 1);
    HF_NO_UNROLL for (int i = threadIdx.x; i < lanes * width; i += blockDim.x) {
        const Index column = first + i % width, channel = column - channels.divide(column) * channels.value;
        Sums sums{};
        HF_NO_UNROLL for (Index row = i / width; row < rows; row += 4 * lanes) {
            Sums parts[4] = {};
            HF_UNROLL for (int u = 0; u < 4; ++u)
                if (row + u * lanes < rows) parts[u] = partials[(row + u * lanes) * channels.value + channel];
            HF_UNROLL for (int u = 0; u < 4; ++u) sums = merge(sums, parts[u]);
        }
        table[i] = sums;
    }
    merge_table(table, hf::min<Index>(lanes, rows), width);
}

// Like a slice of planes, this is summed forwards and applied backwards.
template <int Count, class Shape>
struct ColumnSlice {
    const Job& job;
    const Shape& shape;
    Index column, begin, end;
    int lane, lanes;
    Inputs<Count> held[UNROLL];

    HF_DEVICE Index item(Index batch, int u) const { return begin + (batch * UNROLL + u) * lanes + lane; }
    HF_DEVICE Index rows() const { return column < shape.columns ? end - begin : 0; }
    HF_DEVICE Index batches() const { return hf::ceil_div<Index>(rows(), lanes * UNROLL); }
    HF_DEVICE Index channel(Index of) const { return of - shape.channels.divide(of) * shape.channels.value; }

    HF_DEVICE Offsets<3> locate(Index item) const {
        auto at = shape.row(item);
        HF_UNROLL for (int t = 0; t < 3; ++t) at.in[t] += shape.column(column).in[t];
        return at;
    }

    template <bool Once>
    HF_DEVICE void load(Index batch) {
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const auto at = locate(hf::min(item(batch, u), end - 1));
            held[u].template load_if<Once>(item(batch, u) < end, job, at.in[in_x], at.in[in_dy]);
        }
    }

    // This thread's sums.
    HF_DEVICE States<Sums, Count> sum() {
        States<Sums, Count> sums{};
        hf::Vec<Acc, Count> pivots{};
        Acc count = 0;
        if constexpr (!MOMENTS) {
            HF_UNROLL for (int e = 0; e < Count; ++e) pivots[e] = job.parameters.mean[channel(column + e)];
        }
        HF_NO_UNROLL for (Index b = 0; b < batches(); ++b) {
            load<false>(b);
            if (MOMENTS && b == 0) pivots = held[0].x.template as<Acc>();
            Batch batch[Count] = {};
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (item(b, u) >= end) continue;
                const auto x = held[u].x.template as<Acc>(), dy = held[u].dy.template as<Acc>();
                HF_UNROLL for (int e = 0; e < Count; ++e) batch[e].add(x[e] - pivots[e], dy[e]);
                count += 1;
            }
            HF_UNROLL for (int e = 0; e < Count; ++e) batch[e].join(sums.at[e], pivots[e], count);
        }
        return sums;
    }

    // The last batch must be loaded. This thread's lines lie `across` apart, which spares LDS bank conflicts.
    HF_DEVICE void apply(const Line* mine, int across) {
        Line lines[Count];
        HF_UNROLL for (int e = 0; e < Count; ++e) lines[e] = mine[e * across];
        HF_NO_UNROLL for (Index b = batches() - 1; b >= 0; --b) {
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (item(b, u) >= end) continue;
                auto values = held[u].x.template as<Acc>();
                const auto dy = held[u].dy.template as<Acc>();
                HF_UNROLL for (int e = 0; e < Count; ++e) values[e] = lines[e].at(values[e], dy[e]);
                hf::store<stream_stores>(job.out + locate(item(b, u)).in[in_out], hf::convert<T>(values));
            }
            if (b > 0) load<stream_loads>(b - 1);
        }
    }
};

// LDS holds a table of every thread's sums, and after it a line for each column.
template <int Count, class Shape>
HF_DEVICE void normalise_columns(const Job& job, const Shape& shape, const Pass& pass) {
    const int threads = STATIC ? THREADS : blockDim.x, across = STATIC ? ACROSS : pass.across, width = across * Count;
    const bool sums_slice = has_sums && !(SPLIT && pass.partials_in), sliced = SPLIT || !has_sums;
    const Index tiles = hf::ceil_div<Index>(shape.columns, width), number = block_number() / tiles;
    if (number >= pass.slices) return;
    // The second launch starts where the first ended, on data that is still in L2.
    const Index slice_number = has_sums && !sums_slice ? pass.slices - 1 - number : number;
    const Index first = (block_number() - number * tiles) * width, begin = sliced ? slice_number * pass.per_slice : 0;
    const Index end = sliced ? hf::min(begin + pass.per_slice, shape.items) : shape.items;
    const int position = threadIdx.x % across, lanes = threads / across;
    ColumnSlice<Count, Shape> slice{job, shape, first + position * Count, begin, end, int(threadIdx.x / across), lanes};

    Sums* table = hf::lds<Sums>();
    if (sums_slice) {
        hf::lds<States<Sums, Count>>()[threadIdx.x] = slice.sum();
        merge_table(table, lanes, width);
    } else {
        if (slice.batches()) slice.template load<stream_loads>(slice.batches() - 1);
        if (has_sums) merge_partial_rows(job.partials_in, pass.partials_in, shape.channels, first, width);
    }
    const bool applies = !SPLIT || pass.applies;
    Line* lines = hf::lds<Line>() + (has_sums ? hf::ceil_div(threads * Count * sizeof(Sums), sizeof(Line)) : 0);
    HF_NO_UNROLL for (int i = threadIdx.x; i < width && first + i < shape.columns; i += threads) {
        const bool writes = slice_number == 0 && first + i < shape.channels.value;
        const int place = i % Count * across + i / Count;
        if (applies) lines[place] = job.parameters.line(slice.channel(first + i), table[i], writes);
        else job.partials_out[slice_number * shape.columns + first + i] = table[i];
    }
    if (!applies) return;
    __syncthreads();
    slice.apply(lines + position, across);
}
