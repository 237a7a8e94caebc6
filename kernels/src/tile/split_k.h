// The second launch of a split-K product, which adds fp32 partial sums in a fixed order.
//
// An item is `Width` neighbouring sums, and its parts lie `stride` floats apart. `teams` of a block's threads, a power of
// two, share each item, and each has `Batch` loads in flight, a multiple of 4.
template <int Threads, int Width, int Batch>
struct SplitSum {
    int teams, items, team, item;

    HF_DEVICE SplitSum(unsigned block, int teams)
        : teams(teams), items(Threads / teams), team(threadIdx.x / items), item(block * items + threadIdx.x % items) {}

    // All threads call this with their item's first part, or any item's unless it `exists`. Team 0 calls store(total).
    template <class Store>
    HF_DEVICE void run(const float* first, hf::i64 stride, int splits, bool exists, Store store) const {
        __shared__ hf::Vec<float, Width> shares[Threads];
        hf::Vec<float, Width> total{};
        for (int split = team; split < splits; split += Batch * teams) {
            hf::Vec<float, Width> parts[Batch];
            HF_UNROLL for (int i = 0; i < Batch; ++i)
                parts[i] = hf::load_if<Width>(split + i * teams < splits, first + (split + i * teams) * stride);
            HF_UNROLL for (int i = 0; i < Batch; i += 4)
                HF_UNROLL for (int e = 0; e < Width; ++e)
                    total[e] += (parts[i][e] + parts[i + 1][e]) + (parts[i + 2][e] + parts[i + 3][e]);
        }
        shares[threadIdx.x] = total;
        __syncthreads();
        if (team > 0 || !exists) return;
        for (int other = 1; other < teams; ++other)
            HF_UNROLL for (int e = 0; e < Width; ++e) total[e] += shares[other * items + threadIdx.x][e];
        store(total);
    }
};
