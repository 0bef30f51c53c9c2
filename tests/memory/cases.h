#ifndef MEMORY_CASES_H
#define MEMORY_CASES_H

#include <mpi.h>
#include <stdbool.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void fail(const char *file, int line, const char *what);

extern int rank;

void sparse_send(void);
void alloc_mem_churn(void);
void address_limit(void);
void file_size_limit(void);
void fork_copies_any_size(void);
void hwloc_is_left_alone(void);

#endif
