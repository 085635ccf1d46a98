// Takes its whole share, in MiB, for a moment. If the card was overbooked, the card itself refuses.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALL(name, ...) ((int (*)())dlsym(driver, name))(__VA_ARGS__)

int main(int count, char **arguments) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY), *context, *block;
    int status = CALL("cuInit", 0) || CALL("cuDevicePrimaryCtxRetain", &context, 0) ||
                 CALL("cuCtxSetCurrent", context) || CALL("cuMemAlloc_v2", &block, atol(arguments[1]) << 20);
    printf("%s %d\n", status ? "overbooked" : "admitted", getpid());
    fflush(stdout);
    usleep(1000 * atoi(arguments[2]));
    return status;
}
