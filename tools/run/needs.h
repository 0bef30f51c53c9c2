/* What a program's file says about the libraries that it loads. */
#ifndef RUN_NEEDS_H
#define RUN_NEEDS_H

#include <stdbool.h>

struct needs {
    bool is_static;
    bool address_sanitizer;
    char mpi[256]; /* the soname of an MPI's C library, if the program itself names one */
};

/* Looks `program` up as execvp() does. All is zero for a script, or for a file that cannot be read. */
struct needs read_needs(const char *program);

#endif
