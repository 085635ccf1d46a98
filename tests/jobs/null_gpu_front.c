// A forwarding library with the driver's soname, to preload in front of the null GPU.
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

static int (*next_allocate)(void **, size_t);
static int (*next_figures)(size_t *, size_t *);
static int (*next_total)(size_t *, int);

static int allocate(void **address, size_t bytes) { return bytes > 100 << 20 ? 2 : next_allocate(address, bytes); }

static int figures(size_t *free, size_t *total) {
    int status = next_figures(free, total);
    *free /= 10;
    return status;
}

static int total(size_t *bytes, int device) {
    int status = next_total(bytes, device);
    *bytes /= 10;
    return status;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, size_t flags, int *outcome) {
    __typeof__(cuGetProcAddress_v2) *next = dlsym(RTLD_NEXT, "cuGetProcAddress_v2");
    int status = next(name, function, version, flags, outcome);
    if (!strcmp(name, "cuMemAlloc")) next_allocate = *function, *function = allocate;
    if (!strcmp(name, "cuMemGetInfo")) next_figures = *function, *function = figures;
    if (!strcmp(name, "cuDeviceTotalMem")) next_total = *function, *function = total;
    return status;
}
