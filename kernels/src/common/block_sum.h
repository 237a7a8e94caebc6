// Adds up, in a fixed order, the values of the threads whose numbers differ by multiples of `across`, a power of two.
// The first `across` threads get the totals. All of the block's THREADS must call it.
template <int Count, int Width>
HF_DEVICE void add_lanes(hf::Vec<float, Width> (&values)[Count], int across) {
    __shared__ hf::Vec<float, Width> table[Count][THREADS];
    HF_UNROLL for (int i = 0; i < Count; ++i) table[i][threadIdx.x] = values[i];
    for (int half = THREADS / 2; half >= across; half /= 2) {
        __syncthreads();
        if (int(threadIdx.x) >= half) continue;
        HF_UNROLL for (int i = 0; i < Count; ++i) {
            const hf::Vec<float, Width> other = table[i][threadIdx.x + half];
            HF_UNROLL for (int e = 0; e < Width; ++e) values[i][e] += other[e];
            table[i][threadIdx.x] = values[i];
        }
    }
    __syncthreads();
}
