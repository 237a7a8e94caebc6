// How the cpu back end runs a grid: blocks one after another, each thread on a fiber.
//
// A fiber runs thread after thread until one has to wait, so a kernel that never synchronises is a plain loop. The
// thread that was woken last runs first: one wave runs ahead as far as it can, which exposes a missing barrier.
#ifndef __x86_64__
#include <ucontext.h>
#endif

struct HfDim3 { unsigned x, y, z; };
static HfDim3 threadIdx, blockIdx, blockDim, gridDim;

// Filled in by backends/cpu.py.
struct HfLaunch {
    HfDim3 grid, block;
    unsigned lds_bytes, stack_bytes;
    void** params;
    char* lds;
    char* stacks;
    const char* fault;
};

namespace hf::fibers {

constexpr int most_threads = 1024;

#ifdef __x86_64__
// swapcontext makes a system call for the signal mask; this saves only what a call must preserve.
struct Context { void* stack; };
extern "C" __attribute__((visibility("hidden"))) void hf_switch(Context* from, Context* to);
asm(".pushsection .text\n.local hf_switch\n.type hf_switch, @function\nhf_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");

static void prepare(Context& context, char* stack, unsigned bytes, void (*start)()) {
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-2] = reinterpret_cast<void*>(start);
    context.stack = top - 8;
}
#else
using Context = ucontext_t;
static void hf_switch(Context* from, Context* to) { swapcontext(from, to); }

static void prepare(Context& context, char* stack, unsigned bytes, void (*start)()) {
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = bytes};
    makecontext(&context, start, 0);
}
#endif

// Threads that wait for each other: a block or a wave. A thread that has returned is no longer waited for.
struct Meeting {
    int live, waiting;
    int threads[most_threads];
    void* posted[HF_WAVE];
    void (*action)(void**);
};

static HfLaunch* launch;
static void (*body)(void**);
static Context host, contexts[most_threads], finished;
static Meeting block, waves[most_threads / HF_WAVE];
static int current, started, count, stacks_used, ready[most_threads], ready_count;

[[noreturn]] static void fail(const char* fault) {
    launch->fault = fault;
    hf_switch(&finished, &host);
    __builtin_unreachable();
}

static void become(int thread) {
    current = thread;
    if (blockDim.x == unsigned(count)) threadIdx = {unsigned(thread), 0, 0};
    else threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

static void release(Meeting& meeting) {
    if (meeting.action) meeting.action(meeting.posted);
    meeting.action = nullptr;
    while (meeting.waiting) ready[ready_count++] = meeting.threads[--meeting.waiting];
}

static void run_threads();

static void yield(Context& from) {
    if (ready_count) {
        become(ready[--ready_count]);
        hf_switch(&from, &contexts[current]);
    } else if (started < count) {
        static Context fresh;
        prepare(fresh, launch->stacks + long(stacks_used++) * launch->stack_bytes, launch->stack_bytes, run_threads);
        hf_switch(&from, &fresh);
    } else if (block.live) {
        fail("the threads of a block wait at different barriers");
    } else {
        hf_switch(&from, &host);
    }
}

static void run_threads() {
    while (started < count) {
        become(started++);
        body(launch->params);
        Meeting& wave = waves[current / HF_WAVE];
        wave.posted[current % HF_WAVE] = nullptr;
        if (--wave.live == wave.waiting && wave.live) release(wave);
        if (--block.live == block.waiting) release(block);
    }
    yield(finished);
}

static void meet(Meeting& meeting) {
    if (meeting.waiting + 1 == meeting.live) return release(meeting);
    meeting.threads[meeting.waiting++] = current;
    yield(contexts[current]);
}

// Every lane posts a pointer, and `action` runs once on them all. A lane that has returned has a null one.
static void wave_collective(void* mine, void (*action)(void** lanes)) {
    Meeting& wave = waves[current / HF_WAVE];
    if (wave.action && wave.action != action) fail("the lanes of a wave are in different wave operations");
    wave.posted[current % HF_WAVE] = mine;
    wave.action = action;
    meet(wave);
}

static void run_block() {
    // LDS starts as NaNs, with a guard band after it.
    constexpr unsigned guard_bytes = 256;
    __builtin_memset(launch->lds, 0xff, launch->lds_bytes + guard_bytes);
    started = stacks_used = ready_count = block.waiting = 0;
    block.live = count;
    for (int first = 0; first < count; first += HF_WAVE) {
        Meeting& wave = waves[first / HF_WAVE];
        wave.live = count - first < HF_WAVE ? count - first : HF_WAVE;
        wave.waiting = 0;
        wave.action = nullptr;
        __builtin_memset(wave.posted, 0, sizeof wave.posted);
    }
    yield(host);
    for (unsigned i = 0; i < guard_bytes; ++i)
        if (launch->lds[launch->lds_bytes + i] != char(0xff)) launch->fault = "a write past the end of LDS";
}

static void run_grid(HfLaunch* given, int most, void (*kernel)(void**)) {
    launch = given;
    body = kernel;
    gridDim = launch->grid;
    blockDim = launch->block;
    count = blockDim.x * blockDim.y * blockDim.z;
    launch->fault = count > most ? "the block is larger than the kernel's launch bound" : nullptr;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x && !launch->fault; ++blockIdx.x) run_block();
}

// Calls a kernel with the arguments that `params` points at.
template <class... Done>
static inline void call(void (*)(), auto kernel, void**, Done... done) { kernel(done...); }

template <class Next, class... Rest, class... Done>
static inline void call(void (*)(Next, Rest...), auto kernel, void** params, Done... done) {
    call(static_cast<void (*)(Rest...)>(nullptr), kernel, params + 1, done..., *static_cast<Next*>(*params));
}

}  // namespace hf::fibers
