// Both passes in one launch, the second `lag` tiles behind the first, so that it reads from L2 instead of memory.
//
// Blocks draw tickets, which alternate between summing and applying. A block waits only for lower tickets, whose
// holders are already running and wait for nothing, so it cannot deadlock however few blocks fit the device.
// counters[0] is the next ticket, and counters[1 + i] how many tiles of the ith statistic are summed. All start at 0.

struct Turn {
    Index tile;  // past the last, for a spare block
    bool applies;
};

HF_DEVICE Turn draw_turn(int* counters, Index tiles, Index lag) {
    __shared__ int drawn;
    if (threadIdx.x == 0) drawn = atomicAdd(counters, 1);
    __syncthreads();
    const Index ticket = drawn, turn = ticket - lag;
    if (turn < 0) return {ticket, false};
    if (turn >= 2 * (tiles - lag)) return {ticket - tiles, true};
    return turn % 2 ? Turn{turn / 2, true} : Turn{turn / 2 + lag, false};
}

// One thread calls it, once the block's sums are written.
HF_DEVICE void announce_sums(int* summed) {
    __threadfence();
    atomicAdd(summed, 1);
}

// The whole block calls it. `start_loads` runs while the first look at the counter is on its way.
template <class StartLoads>
HF_DEVICE void await_sums(int* summed, Index tiles, StartLoads start_loads) {
    const bool ready = threadIdx.x != 0 || atomicAdd(summed, 0) == tiles;
    start_loads();
    if (threadIdx.x == 0) {
        while (!ready && atomicAdd(summed, 0) != tiles) {}
        __threadfence();
    }
    __syncthreads();
}

HF_KERNEL(clear_counters, 256, int* counters, int count) {
    const int i = blockIdx.x * 256 + threadIdx.x;
    if (i < count) counters[i] = 0;
}
