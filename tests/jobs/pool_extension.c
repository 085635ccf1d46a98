/* An extension that calls PyTorch's CPU allocator itself. */
#include <stddef.h>

void *alloc_cpu(size_t) __asm__("_ZN3c109alloc_cpuEm");
void free_cpu(void *) __asm__("_ZN3c108free_cpuEPv");

void *take(void) { return alloc_cpu(12345); }
void give_back(void *block) { free_cpu(block); }
