// A 1x1 convolution of packed NCHW floats that goes wrong on request. planted.py names the faults, in this order.
enum Fault {
    NONE, SWAPPED_STRIDES, UNWRITTEN_TAIL, PAST_THE_END, BEFORE_THE_START, ENDLESS_LOOP, CRASH, CHANGED_INPUT,
    WRITTEN_GAP, UNWRITTEN_MIDDLE, WRONG_MIDDLE, STALE_WORKSPACE, PAST_THE_WORKSPACE, READ_PAST_THE_END, SLOW
};

struct Shape { int n, c, k, pixels, y_image_stride; };

HF_KERNEL(planted, 64, float* x, const float* w, float* y, float* workspace, Shape shape, int fault) {
    const int i = blockIdx.x * 64 + threadIdx.x, count = shape.n * shape.k * shape.pixels;
    if (i >= count) return;
    const int pixel = i % shape.pixels, k = i / shape.pixels % shape.k, n = i / shape.pixels / shape.k;
    const bool last = i == count - 1, middle = i == count / 2 + count / 7;
    float sum = fault == STALE_WORKSPACE ? 0 * workspace[0] : 0;
    for (int c = 0; c < shape.c; ++c) {
        const float weight = fault == SWAPPED_STRIDES ? w[c * shape.k + k] : w[k * shape.c + c];
        sum += x[(n * shape.c + c) * shape.pixels + pixel] * weight;
    }
    if (fault == READ_PAST_THE_END && last) sum += 0 * w[shape.k * shape.c];
    if (fault == WRONG_MIDDLE && middle) sum += 0.01f;
    float* out = y + n * shape.y_image_stride + k * shape.pixels + pixel;
    if (!(fault == UNWRITTEN_TAIL && last) && !(fault == UNWRITTEN_MIDDLE && middle)) *out = sum;
    if (!last) return;
    if (fault == PAST_THE_END) out[1] = sum;
    if (fault == BEFORE_THE_START) y[-1] = sum;
    if (fault == WRITTEN_GAP) y[shape.y_image_stride - 1] = sum;
    if (fault == CHANGED_INPUT) x[3] += 1;
    if (fault == PAST_THE_WORKSPACE) workspace[WORKSPACE_FLOATS] = sum;
    if (fault == CRASH) *reinterpret_cast<volatile float*>(8) = sum;
    volatile unsigned spins = 0;
    while (fault == ENDLESS_LOOP || (fault == SLOW && spins < 5000000)) spins = spins + 1;
}
