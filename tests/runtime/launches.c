/* A C program whose threads launch a saved sum of 4 rows of 8. It prints how many sums were wrong, and how often the
 * launches allocated. */
#include <hipfind.h>
#include <pthread.h>
#include <stdio.h>

extern void* __libc_malloc(size_t size);
static __thread int allocations;
static hipfind_invoker* invoker;

void* malloc(size_t size) {
    ++allocations;
    return __libc_malloc(size);
}

typedef struct {
    float value;
    int wrong, allocations;
} Work;

static void* launch_many(void* given) {
    Work* work = given;
    _Alignas(HIPFIND_WORKSPACE_ALIGNMENT) float x[32], y[4], workspace[1024];
    void* tensors[] = {x, y};
    for (int index = 0; index < 32; ++index) x[index] = work->value;
    const int before = allocations;
    for (int round = 0; round < 200; ++round) {
        y[3] = 0;
        work->wrong += hipfind_launch(invoker, NULL, 0, tensors, NULL, workspace, NULL, NULL) || y[3] != 8 * work->value;
    }
    work->allocations = allocations - before;
    return NULL;
}

int main(int count, char** arguments) {
    if (count != 2 || hipfind_invoker_open(arguments[1], "cpu", &invoker)) return puts(hipfind_last_error()), 1;
    if (!allocations) return puts("allocations are not being counted"), 1;
    Work first = {1, 0, 0}, second = {2, 0, 0};
    pthread_t other;
    pthread_create(&other, NULL, launch_many, &second);
    launch_many(&first);
    pthread_join(other, NULL);
    hipfind_invoker_release(invoker);
    printf("%d wrong, %d allocations\n", first.wrong + second.wrong, first.allocations + second.allocations);
}
