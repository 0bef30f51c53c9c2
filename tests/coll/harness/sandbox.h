/* Restrictions that a process puts on itself and its children, as a container would. */
#ifndef HARNESS_SANDBOX_H
#define HARNESS_SANDBOX_H

#include "require.h"
#include <linux/seccomp.h>

/* Gives the listed system calls one seccomp action, and the rest another. Returns what seccomp(2) does. */
int sandbox_filter(const int *calls, size_t count, uint32_t listed, uint32_t others, unsigned flags);

/* unshare(2), inside a new user namespace if that takes one. Skips the case if the machine allows neither. */
void sandbox_unshare(int namespaces);

void sandbox_limit(unsigned resource, size_t limit);

bool write_file(const char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
