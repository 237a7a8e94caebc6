// Inference on packed channels-first data, read as one run of aligned vectors whatever the size of a plane.
// A plane is at least a vector long, so a vector holds elements of at most two channels.

struct FlatShape {
    Index elements, ragged;
    Length plane, channels;
};

HF_DEVICE void normalise_flat(const Job& job, const FlatShape& shape) {
    const int threads = block_threads();
    const Index first = (block_number() * UNROLL * threads + threadIdx.x) * VECTOR;
    Loaded<T, VECTOR> held[UNROLL], residuals[UNROLL];
    HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
        const Index offset = first + u * threads * VECTOR;
        held[u].load_if<stream_loads>(offset < shape.elements, job.data.x + offset);
        residuals[u].load_if<stream_loads>(RESIDUAL && offset < shape.elements, job.data.residual + offset);
    }
    // The lines are worked out in LDS, once for each plane that the block touches.
    const Index block_start = first - threadIdx.x * VECTOR, first_plane = shape.plane.divide(block_start);
    const int planes = shape.plane.divide(block_start + UNROLL * threads * VECTOR - 1) - first_plane + 1;
    Line* lines = hf::lds<Line>();
    HF_NO_UNROLL for (int i = threadIdx.x; i < planes; i += threads)
        lines[i] = job.parameters.line(shape.channels.remainder(first_plane + i), {}, false);
    __syncthreads();
    hf::await_loads();
    HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
        const Index offset = first + u * threads * VECTOR, plane = shape.plane.divide(offset);
        if (offset >= shape.elements) return;
        const Index left = (plane + 1) * shape.plane.value - offset;
        const bool straddles = shape.ragged && left < VECTOR;
        const Line line = lines[plane - first_plane];
        auto values = held[u].as<Acc>();
        const auto residual = residuals[u].as<Acc>();
        if (straddles) {
            const Line next = lines[plane - first_plane + 1];
            HF_UNROLL for (int e = 0; e < VECTOR; ++e)
                values[e] = job.data.y(e < left ? Line(line) : Line(next), values[e], residual[e]);
        } else {
            HF_UNROLL for (int e = 0; e < VECTOR; ++e) values[e] = job.data.y(line, values[e], residual[e]);
        }
        const int inside = shape.elements % VECTOR ? hf::min<Index>(shape.elements - offset, VECTOR) : VECTOR;
        Place<VECTOR>::of(Window<VECTOR>{offset, 0, inside}).store<stream_stores>(job.data.out, hf::convert<T>(values));
    }
}
