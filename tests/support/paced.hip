// Row sums that take as long as they are told to.
HF_KERNEL(paced, 1, const float* x, float* y, int width, int delay) {
    for (volatile int waited = 0; waited < delay;) waited = waited + 1;
    float sum = 0;
    for (int i = 0; i < width; ++i) sum += x[blockIdx.x * width + i];
    y[blockIdx.x] = sum;
}
