/* How the modelled code's accesses reach the model. */
#ifndef MANYCORE_CHARGE_H
#define MANYCORE_CHARGE_H

#include <stddef.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

enum { LOAD = 1, STORE = 2 };

/* `how` has LOAD, STORE or both, and `code` tells one access in the program from another. */
void charge_access(const volatile void *address, size_t len, int how, const void *code);
void charge_element(const void *address, size_t len, int how, const void *code);
void charge_fence(void);
void charge_single_copy(pid_t peer, size_t len);

#pragma GCC visibility pop

#endif
