// The steps of a block on its tile. The kernels differ in which they take, and in where a group's totals come from.
//
// RUN neighbouring channels of a thread always lie in one group, and share their statistics.

// LDS starts with room for one state per wave, which merging needs.
constexpr int merge_bytes = 512;

// Calls `done(i, total)` in one thread for each i below `count`, where the total merges `term(i, j)` for j below
// `terms`. The whole block calls it, and it ends in a barrier. The block's size must be a power of two.
template <class State, class Term, class Done>
HF_DEVICE void merge_each(int count, Index terms, Term term, Done done) {
    int shift = 0;
    while (count << (shift + 1) <= block_threads() && Index(2) << shift < terms) ++shift;
    const int team = 1 << shift, member = threadIdx.x & (team - 1);
    HF_NO_UNROLL for (int first = 0; first < count; first += block_threads() >> shift) {
        const int i = first + (threadIdx.x >> shift);
        const State own = merge_terms<State>(member, i < count ? terms : 0, team, [&](Index j) { return term(i, j); });
        const State total = merge_lanes(own, team, hf::lds<State>());
        if (i < count && member == 0) done(i, total);
    }
    __syncthreads();
}

struct Block {
    static constexpr int channels = Walk::channels, runs = channels / RUN;
    const Job& job;
    const Shape& shape;
    Tile tile;
    Index first_channel, first_group;
    int own_channel;  // this thread's first, counted from the tile's
    Slice<Walk> slice;
    Line lines[channels];
    Acc inverses[runs];

    HF_DEVICE static Block of(const Job& job, const Shape& shape, Tile tile) {
        const int across = shape.across, lanes = shape.lanes, thread = threadIdx.x;
        const bool active = across * lanes == block_threads() || thread < across * lanes;
        const int own = (!active ? 0 : shape.channels_inner ? thread % across : thread / lanes) * channels;
        const int lane = shape.channels_inner ? thread / across : thread % lanes;
        const Index first = (tile.band * shape.shares + tile.share) / shape.slices * shape.width;
        const Index begin = tile.share % shape.slices * shape.per_slice;
        const bool even = STATIC && shape.items % shape.per_slice == 0;
        const Index end = even ? begin + shape.per_slice : hf::min(begin + shape.per_slice, shape.items);
        return {job, shape, tile, first, tile.sample * shape.groups + tile.band * shape.tile_groups, own,
                {job.data, {shape, shape.start(tile.sample, first + own)}, begin, end, lane, lanes, active}};
    }

    // The rest of LDS: two results for each of the tile's groups, and tables of all threads' sums by run and by channel.
    HF_DEVICE Statistics* statistics() const { return reinterpret_cast<Statistics*>(hf::lds<char>() + merge_bytes); }
    HF_DEVICE Gradients* totals() const { return reinterpret_cast<Gradients*>(statistics() + shape.tile_groups); }
    template <class State>
    HF_DEVICE State* run_table() const { return reinterpret_cast<State*>(totals() + shape.tile_groups); }
    HF_DEVICE Gradients* channel_table() const {
        using Largest = hf::Either<MOMENTS, Moments, Gradients>;
        return reinterpret_cast<Gradients*>(run_table<Largest>() + block_threads() * runs);
    }

    // Where a table with `each` sums per thread has those of a column from a lane.
    HF_DEVICE int entry(int each, int column, int lane) const {
        return shape.channels_inner ? lane * shape.across * each + column : column * shape.lanes + lane;
    }

    // Counted from the tile's first group.
    HF_DEVICE int group_of(int run) const {
        return shape.tile_groups == 1 ? 0 : shape.group_channels.divide(own_channel + run * RUN);
    }

    // The sums of the tile's groups, from those of the threads, go to `done(group, sums)`.
    template <class State, class Done>
    HF_DEVICE void merge_threads(const States<State, runs>& own, Done done) const {
        reinterpret_cast<States<State, runs>*>(run_table<State>())[threadIdx.x] = own;
        __syncthreads();
        const hf::u32 columns = hf::min(shape.width, shape.group_channels.value) / RUN, terms = columns * shape.lanes;
        const auto term = [&](int group, hf::u32 j) {
            const int at = shape.channels_inner ? entry(runs, group * columns + j % columns, j / columns) : group * terms + j;
            return run_table<State>()[at];
        };
        merge_each<State>(shape.tile_groups, terms, term, done);
    }

    template <class State>
    HF_DEVICE void write_partials(const States<State, runs>& own, State* partials) const {
        merge_threads(own, [&](int group, State sums) { partials[(first_group + group) * shape.shares + tile.share] = sums; });
    }

    // The sums of the tile's groups, from those of all the tiles that share them, go to `done(group, sums)`.
    template <class State, class Done>
    HF_DEVICE void merge_partials(const State* partials, Done done) const {
        const Index terms = shape.merged ? 1 : shape.shares;
        if (shape.merged) partials += shape.samples * shape.groups * shape.shares;
        const auto term = [&](int group, Index j) { return partials[(first_group + group) * terms + j]; };
        merge_each<State>(shape.tile_groups, terms, term, done);
    }

    HF_DEVICE void load_parameters() {
        HF_UNROLL for (int c = 0; c < channels; ++c) lines[c] = job.affine(shape, tile.sample, first_channel + own_channel + c);
    }

    // The first batch of x must be loaded and, if it is SHIFTED, the parameters.
    HF_DEVICE States<Moments, runs> sum_moments() { return slice.sum<Moments, runs>(lines); }

    HF_DEVICE void keep_statistics(int group, Moments sums) const {
        statistics()[group] = job.statistics(shape, first_group + group, sums, tile.share == 0);
    }

    // Puts the statistics, kept or given, into the lines.
    HF_DEVICE void use_statistics() {
        HF_UNROLL for (int r = 0; r < runs; ++r) {
            const Statistics found = MOMENTS ? statistics()[group_of(r)] : job.given_statistics(first_group + group_of(r));
            inverses[r] = found.inverse;
            HF_UNROLL for (int c = 0; c < RUN; ++c) normalise(lines[r * RUN + c], found);
        }
    }

    // For a block that sums no moments itself.
    HF_DEVICE void load_lines() {
        load_parameters();
        if (MOMENTS) merge_partials(job.moments, [&](int group, Moments sums) { keep_statistics(group, sums); });
        use_statistics();
    }

#if BACKWARD
    // Gives this thread's part of its groups' sums, and leaves that of its channels' in their table.
    HF_DEVICE States<Gradients, runs> sum_gradients() {
        auto sums = slice.sum<Gradients>(lines);
        States<Gradients, runs> own{};
        HF_UNROLL for (int c = 0; c < channels; ++c) {
            own.at[c / RUN] = merge(own.at[c / RUN], weighted(sums.at[c], lines[c]));
            sums.at[c].products *= inverses[c / RUN];
        }
        reinterpret_cast<States<Gradients, channels>*>(channel_table())[threadIdx.x] = sums;
        return own;
    }

    HF_DEVICE void use_totals() {
        HF_UNROLL for (int c = 0; c < channels; ++c)
            differentiate(lines[c], shape, totals()[group_of(c / RUN)], inverses[c / RUN]);
    }

    // The tile's part of dbias and dscale, which may be all of them. A barrier must have followed `sum_gradients`.
    HF_DEVICE void write_parameter_parts() const {
        const Index parts = shape.samples * shape.slices, part = tile.sample * shape.slices + tile.share % shape.slices;
        const auto term = [&](int channel, int lane) { return channel_table()[entry(channels, channel, lane)]; };
        merge_each<Gradients>(shape.width, shape.lanes, term, [&](int channel, Gradients sums) {
            if (parts == 1) job.write_parameters(first_channel + channel, sums);
            else job.parameter_parts[(first_channel + channel) * parts + part] = sums;
        });
    }
#endif
};
