// tma.h on the cpu. A load lands at once and a store only when it is waited for, so LDS that is reused too early gives
// a wrong result. A barrier that never ends its phase is a fault, where a GPU would hang.
#define HF_TENSOR_MAP const hf::tma::TensorMap

namespace hf::tma {

// Filled in by backends/cpu.py. Strides are in bytes.
struct TensorMap { i64 address, lengths[5], strides[5], box[5], steps[5]; };

static int sleepers[fibers::most_threads], sleeper_count;

struct Barrier {
    i32 bytes;
    u8 count, missing, parity, unused;

    void start(int arrivals) { *this = {0, u8(arrivals), u8(arrivals)}; }
    void arrive() { arrive_expecting(0); }
    void arrive_expecting(int more) { --missing, count_bytes(more); }

    void count_bytes(int more) {
        bytes += more;
        if (missing || bytes) return;
        missing = count, parity ^= 1;
        while (sleeper_count) fibers::ready[fibers::ready_count++] = sleepers[--sleeper_count];
    }

    void wait(unsigned wanted) {
        while (parity == wanted) {
            sleepers[sleeper_count++] = fibers::current;
            fibers::yield(fibers::contexts[fibers::current]);
        }
    }
};

template <class Byte>
inline Byte* permuted(Byte* at) { return reinterpret_cast<Byte*>(u64(at) ^ (u64(at) >> 3 & 0x70)); }

// Calls move(element in LDS, element in the tensor or null), and returns the box's bytes.
template <class Move>
inline int for_each_element(const void* rows, const TensorMap& map, const Corner& corner, Move move) {
    check_aligned(rows, 1024);
    check_aligned(reinterpret_cast<void*>(map.address), 16);
    const int count = map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
    for (int element = 0; element < count; ++element) {
        i64 address = map.address;
        bool inside = true;
        for (int axis = 0, rest = element; axis < 5; rest /= map.box[axis++]) {
            const i64 at = corner.at[axis] + rest % map.box[axis] * map.steps[axis];
            inside &= at >= 0 && at < map.lengths[axis];
            address += at * map.strides[axis];
        }
        move(permuted((u16*)rows + element), inside ? reinterpret_cast<u16*>(address) : nullptr);
    }
    return count * sizeof(u16);
}

inline void load_box(void* to, const TensorMap& map, const Corner& corner, Barrier& barrier) {
    barrier.count_bytes(-for_each_element(to, map, corner, [](u16* near, u16* far) { *near = far ? *far : 0; }));
}

static struct StoreQueue {
    struct { const void* from; const TensorMap* map; Corner corner; } stores[4];
    unsigned started, done;
} store_queues[fibers::most_threads];

inline void store_box(const void* from, const TensorMap& map, const Corner& corner) {
    StoreQueue& queue = store_queues[fibers::current];
    if (queue.started - queue.done == 4) fibers::fail("too many stores in flight");
    queue.stores[queue.started++ % 4] = {from, &map, corner};
}

template <int Pending>
inline void wait_stores() {
    for (StoreQueue& queue = store_queues[fibers::current]; queue.started - queue.done > Pending; ++queue.done) {
        const auto& store = queue.stores[queue.done % 4];
        for_each_element(store.from, *store.map, store.corner, [](u16* near, u16* far) { far && (*far = *near); });
    }
}

inline void sync_group(int group) {
    static fibers::Meeting meetings[fibers::most_threads / group_threads];
    meetings[group].live = group_threads;
    fibers::meet(meetings[group]);
}

inline void sync_both_groups() {
    static fibers::Meeting meeting;
    meeting.live = 2 * group_threads;
    fibers::meet(meeting);
}

template <class Half>
inline Vec<Half, 8> times(Vec<Half, 8> left, const Vec<Half, 8>& right) {
    for (int i = 0; i < 8; ++i) left[i] = convert<Half>(widen(left[i]) * widen(right[i]));
    return left;
}

template <class Half>
inline Vec<Half, 8> larger(Vec<Half, 8> left, const Vec<Half, 8>& right) {
    for (int i = 0; i < 8; ++i)
        if (widen(right[i]) > widen(left[i]) || widen(right[i]) != widen(right[i])) left[i] = right[i];
    return left;
}

inline void publish_lds() {}
inline void prefetch_map(const TensorMap&) {}
inline void prefetch_box(const TensorMap&, const Corner&) {}
inline void give_registers() {}
inline void take_registers() {}

template <class Half, bool MnMajor>
inline void read_row(float (&values)[16], const void* start, int mn, u32 panel_bytes) {
    for (int k = 0; k < 16; ++k) {
        const int offset = MnMajor ? mn / 64 * panel_bytes + k * row_bytes + mn % 64 * 2 : mn * row_bytes + k * 2;
        values[k] = widen(*reinterpret_cast<const Half*>(permuted(static_cast<const u8*>(start) + offset)));
    }
}

template <class Half>
inline void multiply_rows(float* sums, const void* first, const void* second, u32 panel_bytes = 16) {
    float rows[2][16], column[16];
    for (int i = 0; i < 2; ++i) read_row<Half, FIRST_MN_MAJOR>(rows[i], first, wave() % 4 * 16 + lane() / 4 + 8 * i, panel_bytes);
    for (int j = 0; j < PRODUCT_COLUMNS / 4; ++j) {
        read_row<Half, SECOND_MN_MAJOR>(column, second, j / 2 * 8 + lane() % 4 * 2 + j % 2, panel_bytes);
        for (int i = 0; i < 2; ++i)
            for (int k = 0; k < 16; ++k) sums[j / 2 * 4 + i * 2 + j % 2] += rows[i][k] * column[k];
    }
    sync_wave();  // a wave is one instruction stream: no lane may free the operands ahead of another
}

template <class Half>
inline void store_columns(void* row, Vec<Half, 4> four) { matrix::exchange_quarters<true, true, 2>(row, &four[0].bits); }

template <class Half>
inline Vec<Half, 4> load_columns(void* row) {
    Vec<Half, 4> four;
    matrix::exchange_quarters<false, true, 2>(row, &four[0].bits);
    return four;
}

}  // namespace hf::tma
