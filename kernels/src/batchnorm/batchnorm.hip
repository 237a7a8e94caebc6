// Batchnorm in every direction and layout.
//
// A dynamic program holds every kernel, so that one binary serves all shapes. A static one holds those for its LAYOUT,
// and for a SPLIT or a PIPELINED one only if it is such. VECTOR elements move in one access, and each thread has UNROLL
// accesses per tensor in flight. The bits of STREAM mark the last reads, and the writes, as not worth caching.
#include "reduce/shape.h"
#include "reduce/merge.h"
#include "sums.h"

#define FLAT 0
#define PLANES 1
#define COLUMNS 2
#define STRIDED 3
#define HAS(layout) (!STATIC || LAYOUT == layout)

constexpr bool stream_loads = STREAM & 1, stream_stores = STREAM & 2;

#define BATCHNORM_KERNEL(name, Shape, ...)                                                                           \
    HF_KERNEL(name, THREADS, const T* __restrict__ x, const T* __restrict__ dy, T* __restrict__ out,                 \
              const SCALE* scale, SCALE* bias, SCALE* dscale, Acc* mean, Acc* spread, Acc* running_mean,             \
              Acc* running_variance, const Sums* partials_in, Sums* partials_out, int* counters, Acc epsilon,        \
              Acc average_factor, Index count, int saved, int running, Pass pass, Shape given) {                     \
        const Job job{x, dy, out, partials_in, partials_out,                                                         \
                      {scale, bias, dscale, mean, spread, running_mean, running_variance, epsilon, average_factor,   \
                       count, saved != 0, running != 0}};                                                            \
        __VA_ARGS__;                                                                                                 \
    }

#if HAS(FLAT) && !MOMENTS && !BACKWARD
#include "flat.h"
BATCHNORM_KERNEL(batchnorm_flat, FlatShape, SHAPE_OF(FlatShape, given); normalise_flat(job, shape))
#endif

#if HAS(PLANES) && (MOMENTS || BACKWARD)
#include "planes.h"
#if !STATIC || !PIPELINED
BATCHNORM_KERNEL(batchnorm_planes, PlaneShape, SHAPE_OF(PlaneShape, given); normalise_planes(job, shape, pass))
#endif
#if PIPELINED
BATCHNORM_KERNEL(batchnorm_pipeline, PlaneShape, SHAPE_OF(PlaneShape, given); pipeline_planes(job, shape, pass, counters))

HF_KERNEL(batchnorm_clear, 256, int* counters, int count) {
    const int i = blockIdx.x * 256 + threadIdx.x;
    if (i < count) counters[i] = 0;
}
#endif
#endif

#if HAS(COLUMNS) || HAS(STRIDED)
#include "columns.h"
#if HAS(COLUMNS)
BATCHNORM_KERNEL(batchnorm_columns, ColumnShape, SHAPE_OF(ColumnShape, given); normalise_columns<VECTOR>(job, shape, pass))
#endif
#if HAS(STRIDED)
BATCHNORM_KERNEL(batchnorm_strided, StridedShape, SHAPE_OF(StridedShape, given); normalise_columns<1>(job, shape, pass))
#endif
#if SPLIT && (MOMENTS || BACKWARD)
BATCHNORM_KERNEL(batchnorm_merge, Length, merge_columns(job, given, pass))
#endif
#endif
