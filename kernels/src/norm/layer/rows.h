// One thread's share of its team's rows, and the passes over them.

// A pointer to an operand that the problem lacks is never followed.
struct Job {
    Data data;
    const SCALE* scale;
    const SCALE* bias;
    Acc* saved_mean;
    Acc* saved_inverse;
    Acc epsilon;
    bool saved;
};

using Values = hf::Vec<Acc, VECTOR>;
using PerRow = hf::Vec<Acc, item_rows>;
using PerParameter = hf::Vec<Acc, item_parameters>;

// One thread's sums towards dscale and dbias, for each item of a chunk.
struct ParameterSums {
    PerParameter scale[UNROLL], bias[UNROLL];
};

struct Rows {
    const Job& job;
    const Shape& shape;
    bool exist;  // the last tile may have spare teams, which still take part in the block's sums
    Index row_vector;
    Offsets<STRIDES> start;
    PerRow mean, inverse;
    struct {
        Loaded<T, VECTOR> x, dy, residual;
        hf::Vec<SCALE, item_parameters> scale, bias;
        Values weighted;  // the gradient at the normalised x
    } held[UNROLL];

    HF_DEVICE static Rows of(const Job& job, const Shape& shape, Index tile) {
        const Index own = (tile << shape.team_bits) + shape.teams().of_this_thread();
        const Index row_vector = hf::min(own, shape.row_vectors - 1);
        return {job, shape, own < shape.row_vectors, row_vector, shape.kept.locate(row_vector)};
    }

    HF_DEVICE static Index item(const Shape& shape, Index chunk, int u) {
        return ((chunk * UNROLL + u) << shape.lane_bits) + shape.lanes().of_this_thread();
    }

    HF_DEVICE bool has(Index chunk, int u) const { return exist && item(shape, chunk, u) < shape.items; }
    HF_DEVICE Index nearest_item(Index chunk, int u) const { return hf::min(item(shape, chunk, u), shape.items - 1); }
    HF_DEVICE Acc share() const { return hf::reciprocal(Acc(shape.count)); }

    HF_DEVICE Index offset(int tensor, Index chunk, int u) const {
        return start.in[tensor % STRIDES] + shape.reduced.locate(nearest_item(chunk, u)).in[tensor % STRIDES];
    }

    template <bool Last>
    HF_DEVICE void load(Index chunk, bool only_x = false) {
        constexpr bool once = Last && stream_loads;
        const Data& data = job.data;
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const bool wanted = has(chunk, u), others = wanted && !only_x;
            held[u].x.load_if<once>(wanted, data.x + offset(in_x, chunk, u));
            held[u].dy.load_if<once>(BACKWARD && others, data.dy + offset(in_dy, chunk, u));
            held[u].residual.load_if<once>(reads_residual && others, data.residual + offset(in_out, chunk, u));
        }
    }

    HF_DEVICE void load_parameters(Index chunk) {
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            const Index first = nearest_item(chunk, u) * item_parameters;
            held[u].scale = hf::load<item_parameters>(job.scale + first);
            if constexpr (CENTRES && reads_bias) held[u].bias = hf::load<item_parameters>(job.bias + first);
        }
    }

    HF_DEVICE Line line(int u, int element) const {
        const int row = element % item_rows, parameter = element % item_parameters;
        const Acc bias = CENTRES && reads_bias ? hf::convert<Acc>(held[u].bias[parameter]) : -0.0f;
        return {mean[row], hf::convert<Acc>(held[u].scale[parameter]) * inverse[row], bias};
    }

    // Each row's sums of the `Terms` numbers that `add(sums, row, x)` adds for an element. They follow each other.
    template <int Terms, class Add>
    HF_DEVICE hf::Vec<Acc, Terms * item_rows> sum_x(Add add) {
        hf::Vec<Acc, Terms * item_rows> sums{};
        HF_NO_UNROLL for (Index chunk = 0; chunk < shape.chunk_count(); ++chunk) {
            if (CHUNKED) load<false>(chunk, true);
            hf::Vec<Acc, Terms * item_rows> part{};  // so that a long row is no single run of additions
            HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                if (!has(chunk, u)) continue;
                const Values x = held[u].x.as<Acc>();
                HF_UNROLL for (int e = 0; e < VECTOR; ++e) add(&part[e % item_rows * Terms], e % item_rows, x[e]);
            }
            HF_UNROLL for (int i = 0; i < Terms * item_rows; ++i) sums[i] = CHUNKED ? sums[i] + part[i] : part[i];
        }
        return shape.sum_over(shape.lanes(), sums);
    }

    // The variance is summed about a first mean, whose rounding error the sum of the deviations then takes back.
    // Without CHUNKED, the rows must be loaded.
    HF_DEVICE void find_statistics() {
        if constexpr (!MOMENTS) {
            mean = CENTRES ? hf::load<item_rows>(job.saved_mean + row_vector * item_rows) : PerRow{};
            inverse = hf::load<item_rows>(job.saved_inverse + row_vector * item_rows);
        } else if constexpr (CENTRES) {
            mean = sum_x<1>([](Acc* sum, int, Acc x) { *sum += x; });
            HF_UNROLL for (int r = 0; r < item_rows; ++r) mean[r] *= share();
            const auto sums = sum_x<2>([&](Acc* sums, int row, Acc x) {
                sums[0] += x - mean[row];
                sums[1] += (x - mean[row]) * (x - mean[row]);
            });
            HF_UNROLL for (int r = 0; r < item_rows; ++r) {
                const Acc step = sums[2 * r] * share();
                mean[r] += step;
                inverse[r] = inverse_deviation(sums[2 * r + 1] * share() - step * step);
            }
        } else {
            const PerRow squares = sum_x<1>([](Acc* sum, int, Acc x) { *sum += x * x; });
            mean = {};
            HF_UNROLL for (int r = 0; r < item_rows; ++r) inverse[r] = inverse_deviation(squares[r] * share());
        }
    }

    // Rounding can leave a constant's variance just below zero. With CLAMPED, epsilon is the least variance.
    HF_DEVICE Acc inverse_deviation(Acc variance) const {
        const Acc least = CLAMPED ? job.epsilon : 0, raised = variance < least ? least : variance;
        return hf::reciprocal(sqrtf(CLAMPED ? raised : raised + job.epsilon));
    }

    HF_DEVICE void save_statistics() const {
        if (!job.saved || !exist || shape.lanes().of_this_thread() != 0) return;
        if (CENTRES) hf::store(job.saved_mean + row_vector * item_rows, mean);
        hf::store(job.saved_inverse + row_vector * item_rows, inverse);
    }

    HF_DEVICE void store(T* tensor, Index chunk, int u, const hf::Vec<T, VECTOR>& values) const {
        hf::store<stream_stores>(tensor + offset(in_out, chunk, u), values);
    }

    HF_DEVICE void write_y(Index chunk) {
        load_parameters(chunk);
        hf::await_loads();
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            if (!has(chunk, u)) continue;
            Values values = held[u].x.as<Acc>();
            const Values residual = held[u].residual.as<Acc>();
            HF_UNROLL for (int e = 0; e < VECTOR; ++e) values[e] = job.data.y(line(u, e), values[e], residual[e]);
            store(job.data.out, chunk, u, hf::convert<T>(values));
        }
    }

    HF_DEVICE Acc normalised(int element, Acc x) const {
        return (x - mean[element % item_rows]) * inverse[element % item_rows];
    }

    // Each row's sum of `weighted` times the normalised x, and after all those, if it centres, its sum of `weighted`.
    using RowSums = hf::Vec<Acc, (1 + CENTRES) * item_rows>;

    // Takes the loaded chunk's gradients back to the normalised x. dresidual then stands in the residual's place.
    HF_DEVICE void weigh(Index chunk, RowSums& rows, ParameterSums& parameters) {
        load_parameters(chunk);
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            held[u].weighted = {};
            if (!has(chunk, u)) continue;
            const Values x = held[u].x.as<Acc>(), residual = held[u].residual.as<Acc>();
            Values dy = held[u].dy.as<Acc>();
            HF_UNROLL for (int e = 0; e < VECTOR; ++e) {
                const int row = e % item_rows, parameter = e % item_parameters;
                dy[e] = job.data.gate(line(u, e), x[e], residual[e], dy[e]);
                const Acc weighted = held[u].weighted[e] = dy[e] * hf::convert<Acc>(held[u].scale[parameter]);
                rows[row] += weighted * normalised(e, x[e]);
                parameters.scale[u][parameter] += dy[e] * normalised(e, x[e]);
                if constexpr (CENTRES) {
                    rows[CENTRES * item_rows + row] += weighted;
                    parameters.bias[u][parameter] += dy[e];
                }
            }
            if constexpr (RESIDUAL) held[u].residual.hold(hf::convert<T>(dy));
        }
    }

    // The chunk must be weighed.
    HF_DEVICE void write_dx(Index chunk, RowSums totals) {
        HF_UNROLL for (int i = 0; i < (1 + CENTRES) * item_rows; ++i) totals[i] *= share();
        hf::await_loads();
        HF_UNROLL for (int u = 0; u < UNROLL; ++u) {
            if (!has(chunk, u)) continue;
            Values values = held[u].x.as<Acc>();
            HF_UNROLL for (int e = 0; e < VECTOR; ++e) {
                const int row = e % item_rows;
                const Acc centred = held[u].weighted[e] - (CENTRES ? totals[CENTRES * item_rows + row] : 0);
                values[e] = inverse[row] * (centred - normalised(e, values[e]) * totals[row]);
            }
            store(job.data.out, chunk, u, hf::convert<T>(values));
            if constexpr (RESIDUAL) store(job.data.dresidual, chunk, u, held[u].residual.as<T>());
        }
    }
};
