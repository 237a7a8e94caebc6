// A reduction of each row of a matrix that goes subtly wrong on request. subtle.py names the faults, in this order.
enum Fault {
    NONE, HALF_OF_THE_ROW, SKIPS_THE_LAST, SKIPS_THE_FIRST, IGNORES_NAN, FINITE_START, CLAMPS,
    EVERY_FOURTH_LAUNCH, FIRST_LAUNCH_ONLY, IDLE_AFTER_THE_FIRST, CHANGING_BITS, KEEPS_ITS_RESULT, NEEDS_MORE_ALIGNMENT
};
enum Op { ADD, MIN, MAX };

// The host is the only device that runs this, so the counts last as long as the runner's process.
static int launches[16][64];

HF_KERNEL(subtle, 1, const T* x, T* y, float* workspace, int width, int op, int fault) {
    const int row = blockIdx.x, launch = launches[fault][row]++;
    const int end = fault == HALF_OF_THE_ROW ? width / 2 : fault == SKIPS_THE_LAST ? width - 1 : width;
    const float largest = fault == FINITE_START ? 60000.f : hf::infinity();
    double result = op == ADD ? 0 : op == MIN ? largest : -largest;
    for (int i = fault == SKIPS_THE_FIRST; i < end; ++i) {
        double value = hf::convert<float>(x[row * width + i]);
        if (fault == CLAMPS) value = value > 1 ? 1 : value < -1 ? -1 : value;
        if (fault == FINITE_START && fabs(value) > largest) continue;
        if (op == ADD) result += value;
        else if (value != value && fault != IGNORES_NAN) result = value;
        else if (op == MIN ? value < result : value > result) result = value;
    }
    if (fault == KEEPS_ITS_RESULT) {
        if (workspace[row] == workspace[row]) result = workspace[row];
        workspace[row] = result;
    }
    if (fault == EVERY_FOURTH_LAUNCH && launch % 4 == 3 && row == 1) result += 1;
    if (fault == FIRST_LAUNCH_ONLY && launch) result = 0;
    if (fault == CHANGING_BITS && launch % 2) result *= 1 + 0x1p-22;
    if (fault == NEEDS_MORE_ALIGNMENT && hf::u64(x) % 64) result = 0;
    if (!(fault == IDLE_AFTER_THE_FIRST && launch)) y[row] = hf::convert<T>(float(result));
}
