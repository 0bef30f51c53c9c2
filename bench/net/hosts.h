/* Two hosts that are network namespaces of the caller's own, joined by wires that can be cut. It needs iproute2, and
 * a process with one thread. A failure ends the process. */
#ifndef BENCH_HOSTS_H
#define BENCH_HOSTS_H

#include <stdbool.h>

enum cut { CUT_LINK, CUT_SILENTLY };

/* False if this user cannot make namespaces. */
bool hosts_create(void);

/* Moves the calling thread, and those that it starts later. */
void hosts_enter(int host);

/* Runs a shell command on a host. */
__attribute__((format(printf, 2, 3))) void hosts_run(int host, const char *format, ...);

/* Adds the interface wire<N> to both, with the addresses 10.7.<N>.1 and 10.7.<N>.2 unless it is to be bare. */
void hosts_add_wire(int wire, bool is_bare);

/* Takes the link down, or loses all that host 1 sends on it. */
void hosts_cut(int wire, enum cut cut);
void hosts_mend(int wire, enum cut cut);

#endif
