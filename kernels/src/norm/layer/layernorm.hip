// Layer norm, or without CENTRES RMS norm, forward and backward. Rows that fit their team's registers are read once.
//
// Going backward, each block takes many tiles and leaves its part of dscale and dbias, and a second launch adds the
// parts. With SERIAL there are no parts, and the second launch reads the data again.
// The bits of STREAM mark the last reads, and the writes, as not worth caching.
#include "platform/load_wait.h"
#include "reduce/shape.h"
#include "reduce/merge.h"
#include "norm/sums.h"
#include "norm/data.h"
#include "shape.h"
#include "rows.h"

// A part of one parameter's dscale and, if there is one, dbias.
struct ParameterPart {
    hf::Vec<Acc, 1 + CENTRES> sums;

    HF_DEVICE void write(SCALE* dscale, SCALE* dbias, Index parameter) const {
        dscale[parameter] = hf::convert<SCALE>(sums[0]);
        if (CENTRES) dbias[parameter] = hf::convert<SCALE>(sums[CENTRES]);
    }
};

HF_DEVICE ParameterPart merge(ParameterPart a, ParameterPart b) {
    HF_UNROLL for (int i = 0; i <= CENTRES; ++i) a.sums[i] += b.sums[i];
    return a;
}

#define LAYERNORM_KERNEL(name, ...)                                                                                  \
    HF_KERNEL(name, THREADS, const T* __restrict__ x, const T* __restrict__ dy, const T* __restrict__ residual,      \
              T* __restrict__ out, T* __restrict__ dresidual, const SCALE* __restrict__ scale,                       \
              const SCALE* __restrict__ bias, SCALE* dscale, SCALE* dbias, Acc* saved_mean, Acc* saved_inverse,      \
              ParameterPart* parts, Acc epsilon, Acc slope, int saved, Shape given) {                                \
        const Job job{{x, dy, residual, out, dresidual, slope}, scale, bias, saved_mean, saved_inverse, epsilon,     \
                      saved != 0};                                                                                   \
        SHAPE_OF(Shape, given);                                                                                      \
        __VA_ARGS__;                                                                                                 \
    }

#if !BACKWARD
HF_DEVICE void normalise_tile(const Job& job, const Shape& shape) {
    Rows rows = Rows::of(job, shape, block_number());
    if (!CHUNKED) rows.load<true>(0);
    rows.find_statistics();
    // The chunks that were read last are the likeliest to be in a cache.
    HF_NO_UNROLL for (Index chunk = shape.chunk_count() - 1; chunk >= 0; --chunk) {
        if (CHUNKED) rows.load<true>(chunk);
        rows.write_y(chunk);
    }
    rows.save_statistics();
}

LAYERNORM_KERNEL(layernorm_forward, normalise_tile(job, shape))
#else

// Adds the sums of the block's teams, and calls `done(parameter, part)` in one thread for each of the chunk's.
template <class Done>
HF_DEVICE void sum_teams(const Shape& shape, Index chunk, const ParameterSums& own, Done done) {
    HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
        const PerParameter scale = shape.sum_over(shape.teams(), own.scale[u]);
        const PerParameter bias = CENTRES ? shape.sum_over(shape.teams(), own.bias[u]) : scale;
        const Index item = Rows::item(shape, chunk, u);
        if (shape.teams().of_this_thread() != 0 || item >= shape.items) continue;
        HF_UNROLL for (int p = 0; p < item_parameters; ++p) {
            ParameterPart part{{{scale[p]}}};
            part.sums[CENTRES] = bias[p];
            done(item * item_parameters + p, part);
        }
    }
}

// A thread keeps its sums for the parameters in registers. With CHUNKED it adds to the block's parts after each chunk.
HF_DEVICE void differentiate_tiles(const Job& job, const Shape& shape, ParameterPart* parts) {
    parts += blockIdx.x * shape.count;
    ParameterSums parameters{};
    HF_NO_UNROLL for (Index tile = blockIdx.x; tile < shape.tiles; tile += gridDim.x) {
        Rows rows = Rows::of(job, shape, tile);
        if (!CHUNKED) rows.load<true>(0);
        rows.find_statistics();
        Rows::RowSums sums{};
        HF_NO_UNROLL for (Index chunk = 0; chunk < shape.chunk_count(); ++chunk) {
            if (CHUNKED) rows.load<false>(chunk), parameters = {};
            rows.weigh(chunk, sums, parameters);
            if constexpr (CHUNKED && !SERIAL)
                sum_teams(shape, chunk, parameters, [&](Index at, ParameterPart part) {
                    parts[at] = tile == blockIdx.x ? part : merge(parts[at], part);
                });
        }
        const Rows::RowSums totals = shape.sum_over(shape.lanes(), sums);
        HF_NO_UNROLL for (Index chunk = shape.chunk_count() - 1; chunk >= 0; --chunk) {
            if constexpr (CHUNKED) {
                ParameterSums unused{};
                rows.load<true>(chunk);
                rows.weigh(chunk, sums, unused);
            }
            rows.write_dx(chunk, totals);
        }
    }
    if (!CHUNKED) sum_teams(shape, 0, parameters, [&](Index at, ParameterPart part) { parts[at] = part; });
}

LAYERNORM_KERNEL(layernorm_backward, differentiate_tiles(job, shape, parts))

#if SERIAL
// A block takes one chunk of all the rows.
HF_DEVICE void sum_parameters(const Job& job, const Shape& shape, SCALE* dscale, SCALE* dbias) {
    const Index chunk = block_number();
    ParameterSums parameters{};
    HF_NO_UNROLL for (Index tile = 0; tile < shape.tiles; ++tile) {
        Rows rows = Rows::of(job, shape, tile);
        Rows::RowSums unused{};
        rows.find_statistics();
        rows.load<false>(chunk);
        rows.weigh(chunk, unused, parameters);
    }
    sum_teams(shape, chunk, parameters, [&](Index at, ParameterPart part) { part.write(dscale, dbias, at); });
}

LAYERNORM_KERNEL(layernorm_parameters, sum_parameters(job, shape, dscale, dbias))
#else
// A block takes `width` neighbouring parameters, a power of two.
HF_KERNEL(layernorm_merge, 256, const ParameterPart* parts, SCALE* dscale, SCALE* dbias, Index blocks, Index count, int width) {
    const int lanes = 256 / width, lane = threadIdx.x / width;
    const Index parameter = block_number() * width + threadIdx.x % width;
    const auto part = [&](Index block) { return parts[block * count + parameter]; };
    ParameterPart* table = hf::lds<ParameterPart>();
    table[threadIdx.x] = merge_terms<ParameterPart>(lane, parameter < count ? blocks : 0, lanes, part);
    merge_table(table, lanes, width);
    if (lane == 0 && parameter < count) table[threadIdx.x].write(dscale, dbias, parameter);
}
#endif
#endif
