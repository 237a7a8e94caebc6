// Winograd's transforms, between a tensor's windows and *planes*: one plane for each element of a transformed window.
//
// A thread takes one window, multiplies it by DOWN from the left and by ACROSS (transposed) from the right, and so
// goes from the tensor to the planes or, if INVERSE, back. solvers/conv/winograd.py works out the matrices.
#include "steps/epilogue.h"

constexpr int window_rows = WINDOW_ROWS, window_columns = WINDOW_COLUMNS;
constexpr int in_rows = INVERSE ? PLANE_ROWS : window_rows, in_columns = INVERSE ? PLANE_COLUMNS : window_columns;
constexpr int out_rows = INVERSE ? window_rows : PLANE_ROWS, out_columns = INVERSE ? window_columns : PLANE_COLUMNS;

#include "winograd_guard.h"

// How many lie along each of the tensor's axes. They are numbered with the axes in ORDER, fastest first.
struct Windows {
    hf::Divisor counts[5];
    int count, height, width, first_row, first_column, row_step, column_step;
};
struct Strides { Axes tensor, planes; INDEX plane; };

template <int Rows, int Columns>
HF_DEVICE constexpr float largest_factor(const float (&matrix)[Rows][Columns], int column) {
    float largest = 0;
    HF_UNROLL for (int row = 0; row < Rows; ++row) largest = hf::max(largest, hf::max(matrix[row][column], -matrix[row][column]));
    return largest;
}

HF_KERNEL(transform, 128, const float* __restrict__ from, float* __restrict__ to, Windows windows, Strides strides
          STEP_IF(INVERSE)(, const float* __restrict__ image, const float* __restrict__ other, Convolution convolution) EPILOGUE_PARAMETERS) {
    const int number = blockIdx.x * 128 + threadIdx.x;
    const bool exists = number < windows.count;
    if (!INVERSE && !exists) return;
    constexpr int order[5] = {ORDER};
    int rest = hf::min(number, windows.count - 1);
    Axes window;
    HF_UNROLL for (const int axis : order) {
        const int quotient = windows.counts[axis].divide(rest);
        window.at[axis] = rest - quotient * windows.counts[axis], rest = quotient;
    }
    const INDEX in_planes = Convolution::offset_of(window, strides.planes);
    const int top = window.at[3] = windows.first_row + window.at[3] * windows.row_step;
    const int left = window.at[4] = windows.first_column + window.at[4] * windows.column_step;
    const INDEX in_tensor = Convolution::offset_of(window, strides.tensor);
    const auto inside = [&](int i, int j) { return unsigned(top + i) < windows.height && unsigned(left + j) < windows.width; };
    const auto offset = [&](int i, int j) { return in_tensor + i * strides.tensor.at[3] + j * strides.tensor.at[4]; };

    constexpr float down[out_rows][in_rows] = {DOWN}, across[out_columns][in_columns] = {ACROSS};
    float in[in_rows][in_columns], largest = 0;
    HF_UNROLL for (int i = 0; i < in_rows; ++i) {
        HF_UNROLL for (int j = 0; j < in_columns; ++j) {
            in[i][j] = INVERSE ? from[in_planes + (i * in_columns + j) * strides.plane]
                               : hf::load_if<1>(inside(i, j), from + offset(i, j))[0];
            if (INVERSE) largest = fmaxf(largest, fabsf(in[i][j]) * (largest_factor(down, i) * largest_factor(across, j)));
        }
    }

    float out[out_rows][out_columns] = {};
    HF_UNROLL for (int i = 0; i < out_rows; ++i) {
        float mixed[in_columns] = {};
        HF_UNROLL for (int k = 0; k < in_rows; ++k)
            HF_UNROLL for (int j = 0; j < in_columns; ++j)
                if (down[i][k] != 0) mixed[j] += down[i][k] * in[k][j];
        HF_UNROLL for (int j = 0; j < out_columns; ++j) {
            HF_UNROLL for (int k = 0; k < in_columns; ++k)
                if (across[j][k] != 0) out[i][j] += across[j][k] * mixed[k];
            if (!INVERSE) to[in_planes + (i * out_columns + j) * strides.plane] = out[i][j];
        }
    }

#if INVERSE
    const auto store = [&](const Results& results) {
        HF_UNROLL for (int i = 0; i < out_rows; ++i) {
            HF_UNROLL for (int j = 0; j < out_columns; j += WIDTH) {
                hf::Vec<float, WIDTH> values;
                HF_UNROLL for (int e = 0; e < WIDTH; ++e) values[e] = results[i][j + e];
                if (inside(i, j)) GIVEN_EPILOGUE.store<1>(to, offset(i, j), int(window.at[1]), values);
            }
        }
    };
    const int rows = hf::min(out_rows, windows.height - top), columns = hf::min(out_columns, windows.width - left);
    const bool spoilt = exists && is_spoilt(out, rows, columns, largest);
    if (exists && !spoilt) store(out);
    mend(spoilt, window, image, other, convolution, store);
#endif
}
