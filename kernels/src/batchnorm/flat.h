// Inference on packed channels-first data, read as one run of aligned vectors whatever the size of a plane.
// A plane is at least a vector long, so a vector holds elements of at most two channels.

struct FlatShape {
    Index elements, ragged;
    Length plane, channels;
};

HF_DEVICE void normalise_flat(const Job& job, const FlatShape& shape) {
    const int threads = STATIC ? THREADS : blockDim.x;
    const Index first = (block_number() * UNROLL * threads + threadIdx.x) * VECTOR;
    Loaded<T, VECTOR> held[UNROLL];
    HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
        const Index offset = first + u * threads * VECTOR;
        held[u].load_if<stream_loads>(offset < shape.elements, job.x + offset);
    }
    // The lines are worked out in LDS, once for each plane that the block touches.
    const Index block_start = first - threadIdx.x * VECTOR, first_plane = shape.plane.divide(block_start);
    const int planes = shape.plane.divide(block_start + UNROLL * threads * VECTOR - 1) - first_plane + 1;
    Line* lines = hf::lds<Line>();
    HF_NO_UNROLL for (int i = threadIdx.x; i < planes; i += threads) {
        const Index channel = first_plane + i - shape.channels.divide(first_plane + i) * shape.channels.value;
        lines[i] = job.parameters.line(channel, {}, false);
    }
    __syncthreads();
    HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
        const Index offset = first + u * threads * VECTOR, plane = shape.plane.divide(offset);
        if (offset >= shape.elements) return;
        const Index left = (plane + 1) * shape.plane.value - offset;
        const bool straddles = shape.ragged && left < VECTOR;
        const Line line = lines[plane - first_plane];
        auto values = held[u].as<Acc>();
        if (straddles) {
            const Line next = lines[plane - first_plane + 1];
            HF_UNROLL for (int e = 0; e < VECTOR; ++e)
                values[e] = e < left ? line.at(values[e], 0) : next.at(values[e], 0);
        } else {
            HF_UNROLL for (int e = 0; e < VECTOR; ++e) values[e] = line.at(values[e], 0);
        }
        const auto results = hf::convert<T>(values);
        if (shape.elements % VECTOR == 0 || offset + VECTOR <= shape.elements) {
            hf::store<stream_stores>(job.out + offset, results);
        } else {
            HF_UNROLL for (int e = 0; e < VECTOR; ++e)
                if (offset + e < shape.elements) job.out[offset + e] = results[e];
        }
    }
}
