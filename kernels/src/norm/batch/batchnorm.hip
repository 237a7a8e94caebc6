// Batchnorm in every direction and layout.
//
// A dynamic program holds every kernel, so that one binary serves all shapes. A static one holds those for its LAYOUT,
// and for a SPLIT or a PIPELINED one only if it is such. VECTOR elements move in one access, and each thread has UNROLL
// accesses per tensor in flight. The bits of STREAM mark the last reads, and the writes, as not worth caching.
#include "reduce/shape.h"
#include "reduce/merge.h"
#include "norm/sums.h"
#include "norm/slice.h"
#include "job.h"

#define FLAT 0
#define PLANES 1
#define COLUMNS 2
#define STRIDED 3
#define HAS(layout) (!STATIC || LAYOUT == layout)

#define BATCHNORM_KERNEL(name, Shape, ...)                                                                           \
    HF_KERNEL(name, THREADS, const T* __restrict__ x, const T* __restrict__ dy, const T* __restrict__ residual,      \
              T* __restrict__ out, T* __restrict__ dresidual, const SCALE* scale, const SCALE* bias, SCALE* dscale,  \
              SCALE* dbias, Acc* saved_mean, Acc* saved_inverse, RUNNING* running_mean, RUNNING* running_variance,   \
              const Sums* partials_in, Sums* partials_out, int* counters, Acc epsilon, Acc average_factor,           \
              Acc slope, Index count, int saved, int running, Pass pass, Shape given) {                              \
        const Job job{{x, dy, residual, out, dresidual, slope}, partials_in, partials_out,                           \
                      {scale, bias, dscale, dbias, saved_mean, saved_inverse, running_mean, running_variance,        \
                       epsilon, average_factor, count, saved != 0, running != 0}};                                   \
        SHAPE_OF(Shape, given);                                                                                      \
        __VA_ARGS__;                                                                                                 \
    }

#if HAS(FLAT) && !MOMENTS && !BACKWARD
#include "flat.h"
BATCHNORM_KERNEL(batchnorm_flat, FlatShape, normalise_flat(job, shape))
#endif

#if HAS(PLANES) && (MOMENTS || BACKWARD)
#include "planes.h"
#if !STATIC || !PIPELINED
BATCHNORM_KERNEL(batchnorm_planes, PlaneShape, normalise_planes(job, shape, pass))
#endif
#if PIPELINED
BATCHNORM_KERNEL(batchnorm_pipeline, PlaneShape, pipeline_planes(job, shape, pass, counters))
#endif
#endif

#if HAS(COLUMNS) || HAS(STRIDED)
#include "columns.h"
#if HAS(COLUMNS)
BATCHNORM_KERNEL(batchnorm_columns, ColumnShape, normalise_columns<VECTOR>(job, shape, pass))
#endif
#if HAS(STRIDED)
BATCHNORM_KERNEL(batchnorm_strided, StridedShape, normalise_columns<1>(job, shape, pass))
#endif
#if SPLIT && (MOMENTS || BACKWARD)
// An optional launch between the two, which leaves one row of sums so that no later block has to merge many.
HF_KERNEL(batchnorm_merge, THREADS, const Sums* partials, Sums* merged, Index rows, int width, Length channels) {
    const Index first = block_number() * width;
    merge_partial_rows(partials, rows, channels, first, width);
    if (threadIdx.x < width && first + threadIdx.x < channels.value)
        merged[first + threadIdx.x] = hf::lds<Sums>()[threadIdx.x];
}
#endif
#endif
