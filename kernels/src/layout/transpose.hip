// Copies a tensor between two layouts through a square tile in LDS, so that both sides are accessed in their own order.
//
// The tile's rows run along the axis that is fastest in the source, and its columns along the one fastest in the target.
// READ_WIDTH and WRITE_WIDTH elements move in one access. Up to three further axes are spread over the blocks.
using Int = OFFSET;
using Elem = hf::Word<ELEMENT_BYTES>;

struct Axis { Int length, source, target; };
struct Shape { Axis along, across, others[3]; Int tiles; };

constexpr int pitch = SIDE + (ELEMENT_BYTES < 4 ? 4 / ELEMENT_BYTES : 1);  // an odd count of words spreads the banks

HF_KERNEL(transpose, THREADS, const Elem* __restrict__ source, Elem* __restrict__ target, const Shape shape) {
    __shared__ Elem tile[SIDE][pitch];
    for (hf::i64 number = blockIdx.x; number < shape.tiles; number += gridDim.x) {
        Int rest = Int(number);
        const auto peel = [&](Int length) {
            const Int coordinate = rest % length;
            rest /= length;
            return coordinate;
        };
        const Int left = peel(hf::ceil_div(shape.along.length, Int(SIDE))) * SIDE;
        const Int top = peel(hf::ceil_div(shape.across.length, Int(SIDE))) * SIDE;
        const Elem* from = source + left * shape.along.source + top * shape.across.source;
        Elem* to = target + left * shape.along.target + top * shape.across.target;
        HF_UNROLL for (int i = 0; i < 3; ++i) {
            const Int at = shape.others[i].length > 1 ? peel(shape.others[i].length) : 0;
            from += at * shape.others[i].source;
            to += at * shape.others[i].target;
        }
        const Int columns = shape.along.length - left, rows = shape.across.length - top;

        constexpr int row_reads = SIDE / READ_WIDTH, reads = SIDE * row_reads / THREADS;
        hf::Vec<Elem, READ_WIDTH> values[reads];
        HF_UNROLL for (int i = 0; i < reads; ++i) {
            const int at = i * THREADS + threadIdx.x, row = at / row_reads, column = at % row_reads * READ_WIDTH;
            const bool inside = row < rows && column < columns;
            values[i] = hf::load_if<READ_WIDTH>(inside, from + row * shape.across.source + column * shape.along.source);
        }
        HF_UNROLL for (int i = 0; i < reads; ++i) {
            const int at = i * THREADS + threadIdx.x, row = at / row_reads, column = at % row_reads * READ_WIDTH;
            HF_UNROLL for (int j = 0; j < READ_WIDTH; ++j) tile[row][column + j] = values[i][j];
        }
        __syncthreads();

        constexpr int column_writes = SIDE / WRITE_WIDTH;
        HF_UNROLL for (int i = 0; i < SIDE * column_writes / THREADS; ++i) {
            const int at = i * THREADS + threadIdx.x, column = at / column_writes, row = at % column_writes * WRITE_WIDTH;
            hf::Vec<Elem, WRITE_WIDTH> written;
            HF_UNROLL for (int j = 0; j < WRITE_WIDTH; ++j) written[j] = tile[row + j][column];
            if (row < rows && column < columns)
                hf::store(to + row * shape.across.target + column * shape.along.target, written);
        }
        __syncthreads();
    }
}
