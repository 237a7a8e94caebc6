// Winograd's transforms, between a tensor's windows and *planes*: one plane for each element of a transformed window.
//
// A thread takes one window, multiplies it by DOWN from the left and by ACROSS (transposed) from the right, and so
// goes from the tensor to the planes or, if INVERSE, back. solvers/conv/winograd.py works out the matrices.
#include "steps/epilogue.h"

constexpr int window_rows = WINDOW_ROWS, window_columns = WINDOW_COLUMNS;
constexpr int in_rows = INVERSE ? PLANE_ROWS : window_rows, in_columns = INVERSE ? PLANE_COLUMNS : window_columns;
constexpr int out_rows = INVERSE ? window_rows : PLANE_ROWS, out_columns = INVERSE ? window_columns : PLANE_COLUMNS;

#include "winograd_guard.h"

// A window's number has five digits, fastest first. Each also moves it through the tensor by its `steps`.
struct Digits {
    hf::Divisor radix[5];
    Window steps[5];
    int count, height, width, first_row, first_column;
};
struct Strides { INDEX tensor[5], planes[5], row, column, plane; };

template <int Rows, int Columns>
HF_DEVICE constexpr float largest_factor(const float (&matrix)[Rows][Columns], int column) {
    float largest = 0;
    HF_UNROLL for (int row = 0; row < Rows; ++row) largest = hf::max(largest, hf::max(matrix[row][column], -matrix[row][column]));
    return largest;
}

#if INVERSE
#define GUARD_PARAMETERS , const float* __restrict__ image, const float* __restrict__ other, Inputs inputs, Items items
#else
#define GUARD_PARAMETERS
#endif

HF_KERNEL(transform, 128, const float* __restrict__ from, float* __restrict__ to, Digits digits, Strides strides
          GUARD_PARAMETERS EPILOGUE_PARAMETERS) {
    const int number = blockIdx.x * 128 + threadIdx.x;
    const bool exists = number < digits.count;
    if (!INVERSE && !exists) return;
    int rest = hf::min(number, digits.count - 1);
    Window window{0, 0, 0, digits.first_row, digits.first_column};
    INDEX in_tensor = 0, in_planes = 0;
    HF_UNROLL for (int i = 0; i < 5; ++i) {
        const int quotient = digits.radix[i].divide(rest), digit = rest - quotient * digits.radix[i];
        const Window& step = digits.steps[i];
        rest = quotient;
        window = {window.outer + digit * step.outer, window.channel + digit * step.channel, window.depth + digit * step.depth,
                  window.top + digit * step.top, window.left + digit * step.left};
        in_tensor += digit * strides.tensor[i];
        in_planes += digit * strides.planes[i];
    }
    const int top = window.top, left = window.left;
    const auto inside = [&](int i, int j) { return unsigned(top + i) < digits.height && unsigned(left + j) < digits.width; };
    const auto offset = [&](int i, int j) { return in_tensor + (top + i) * strides.row + (left + j) * strides.column; };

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
                if (inside(i, j)) GIVEN_EPILOGUE.store<1>(to, offset(i, j), window.channel, values);
            }
        }
    };
    const int rows = hf::min(out_rows, digits.height - top), columns = hf::min(out_columns, digits.width - left);
    const bool spoilt = exists && is_spoilt(out, rows, columns, largest);
    if (exists && !spoilt) store(out);
    mend(spoilt, window, image, other, inputs, items, store);
#endif
}
