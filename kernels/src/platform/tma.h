// What a block needs to split its waves into some that only load and groups of four that only multiply. Only targets
// with HF_HAS_TMA have it: Hopper, and the cpu in Hopper's form.
//
// Boxes. One thread copies a box between a tensor and LDS, by a `TensorMap` that the host made (kernels/invoker.py).
// In LDS a box is rows of 128 bytes, permuted as in tile/lds_tile.h. It starts on a multiple of 1024 bytes. Elements
// outside the tensor are loaded as zeros, and are not stored.
//
//     load_box(to, map, corner, barrier)    counts the box's bytes on the barrier as they arrive
//     prefetch_box(map, corner)             asks the L2 cache for it
//     store_box(from, map, corner)          after `publish_lds` by each thread that wrote it, and a barrier
//     wait_stores<Pending>()                until all but so many of this thread's stores have read their LDS
//
// Barriers. A `Barrier` in LDS ends a phase when its count of arrivals, and all the bytes that they announced, are in.
//
//     start(count)    arrive()    arrive_expecting(bytes)
//     wait(parity)                          until a phase of that parity has ended; parity 1 has at the start
//
// Products. A group adds, to 64 x PRODUCT_COLUMNS sums, 16 deep of two operands in LDS. An operand is K-major or,
// with FIRST_MN_MAJOR or SECOND_MN_MAJOR, MN-major in panels of 64. These three are build parameters.
// Sum 4j + i of a lane is in row 16 * (wave % 4) + lane / 4 + i / 2 * 8 and column 8j + lane % 4 * 2 + i % 2.
//
//     multiply_rows<Half>(sums, first, second, panel_bytes)    between the batch calls of matrix_group.h
//     store_columns(row, four)    load_columns<Half>(row)      a wave's 16 x 8 sums, each column a row in
//                                                              LDS; lane l names half l / 8 % 2 of column l % 8
//
//     sync_group(group)    sync_both_groups()    a barrier of the block's first or second group, or of the two
//     times(left, right)                         eight 16-bit products, each rounded once
//     larger(left, right)                        eight 16-bit maxima, which a NaN wins
#include "matrix_group.h"

namespace hf::tma {

constexpr int row_bytes = 128, group_threads = 4 * HF_WAVE;
struct Corner { int at[5]; };

}  // namespace hf::tma

#if HF_CPU
#include "tma_cpu.h"
#elif HF_NVIDIA
#include "tma_nvidia.h"
#endif
