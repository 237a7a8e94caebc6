// Winograd's transforms, between a tensor's windows and *planes*: one plane for each element of a transformed window.
//
// A thread takes one window, multiplies it by DOWN from the left and by ACROSS (transposed) from the right, and so
// goes from the tensor to the planes or, if INVERSE, back. solvers/conv/winograd.py works out the matrices.
#include "epilogue.h"

constexpr int window_rows = WINDOW_ROWS, window_columns = WINDOW_COLUMNS;
constexpr int in_rows = INVERSE ? PLANE_ROWS : window_rows, in_columns = INVERSE ? PLANE_COLUMNS : window_columns;
constexpr int out_rows = INVERSE ? window_rows : PLANE_ROWS, out_columns = INVERSE ? window_columns : PLANE_COLUMNS;

// A window's number has five digits, fastest first. They also move it over the rows, the columns and the channels.
struct Digits {
    hf::Divisor radix[5];
    int row_step[5], column_step[5], channel_step[5], count, height, width, first_row, first_column;
};
struct Strides { INDEX tensor[5], planes[5], row, column, plane; };

HF_KERNEL(transform, 128, const float* __restrict__ from, float* __restrict__ to, Digits digits, Strides strides
          EPILOGUE_PARAMETERS) {
    int rest = blockIdx.x * 128 + threadIdx.x, top = digits.first_row, left = digits.first_column, channel = 0;
    if (rest >= digits.count) return;
    INDEX in_tensor = 0, in_planes = 0;
    HF_UNROLL for (int i = 0; i < 5; ++i) {
        const int quotient = digits.radix[i].divide(rest), digit = rest - quotient * digits.radix[i];
        rest = quotient;
        top += digit * digits.row_step[i];
        left += digit * digits.column_step[i];
        channel += digit * digits.channel_step[i];
        in_tensor += digit * strides.tensor[i];
        in_planes += digit * strides.planes[i];
    }
    const auto inside = [&](int i, int j) { return unsigned(top + i) < digits.height && unsigned(left + j) < digits.width; };
    const auto offset = [&](int i, int j) { return in_tensor + (top + i) * strides.row + (left + j) * strides.column; };

    float in[in_rows][in_columns];
    HF_UNROLL for (int i = 0; i < in_rows; ++i)
        HF_UNROLL for (int j = 0; j < in_columns; ++j)
            in[i][j] = INVERSE ? from[in_planes + (i * in_columns + j) * strides.plane]
                               : hf::load_if<1>(inside(i, j), from + offset(i, j))[0];

    constexpr float down[out_rows][in_rows] = {DOWN}, across[out_columns][in_columns] = {ACROSS};
    HF_UNROLL for (int i = 0; i < out_rows; ++i) {
        float mixed[in_columns] = {};
        HF_UNROLL for (int k = 0; k < in_rows; ++k)
            HF_UNROLL for (int j = 0; j < in_columns; ++j)
                if (down[i][k] != 0) mixed[j] += down[i][k] * in[k][j];
        HF_UNROLL for (int j = 0; j < out_columns; j += WIDTH) {
            hf::Vec<float, WIDTH> values{};
            HF_UNROLL for (int e = 0; e < WIDTH; ++e)
                HF_UNROLL for (int k = 0; k < in_columns; ++k)
                    if (across[j + e][k] != 0) values[e] += across[j + e][k] * mixed[k];
            if (!INVERSE) hf::store(to + (in_planes + (i * out_columns + j) * strides.plane), values);
            else if (inside(i, j)) GIVEN_EPILOGUE.store<1>(to, offset(i, j), channel, values);
        }
    }
}
