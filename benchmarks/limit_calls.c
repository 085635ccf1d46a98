// Prints the nanoseconds of CPU time that each kind of driver call takes, found as NVIDIA's runtime finds it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef int (*Call)();
enum { REPEATS = 20000, ROUNDS = 15, LIVE_BLOCKS = 1000 };
static const size_t BYTES = 2 << 20;
static Call look_up;

static Call find(const char *name) {
    Call function;
    if (look_up(name, &function, 12000, 0L, NULL)) exit(2);
    return function;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

#define MEASURE(label, calls)                                  \
    do {                                                       \
        double best = 1e18;                                    \
        for (int round = 0; round < ROUNDS; round++) {         \
            double start = now();                              \
            for (int repeat = 0; repeat < REPEATS; repeat++)   \
                if (calls) exit(3);                            \
            double each = (now() - start) / REPEATS;           \
            if (each < best) best = each;                      \
        }                                                      \
        printf("%s\t%f\n", label, best);                       \
    } while (0)

int main(void) {
    look_up = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2");
    Call allocate = find("cuMemAlloc"), give_back = find("cuMemFree"), create = find("cuMemCreate"),
         release = find("cuMemRelease"), allocate_async = find("cuMemAllocAsync"),
         give_back_async = find("cuMemFreeAsync"), launch = find("cuLaunchKernel");
    void *context, *block;
    unsigned on_card[8] = {1, 0, 1, 0};
    if (find("cuInit")(0) || find("cuDevicePrimaryCtxRetain")(&context, 0) || find("cuCtxSetCurrent")(context)) return 2;
    for (int live = 0; live < LIVE_BLOCKS; live++)
        if (allocate(&block, BYTES)) return 2;

    MEASURE("`cuMemAlloc` and its free", allocate(&block, BYTES) || give_back(block));
    MEASURE("`cuMemCreate` and its release", create(&block, BYTES, on_card, 0L) || release(block));
    MEASURE("`cuMemAllocAsync` and its free", allocate_async(&block, BYTES, NULL) || give_back_async(block, NULL));
    MEASURE("`cuLaunchKernel`", launch(context, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}
