/* What a program's file says about the libraries that it loads. */
#ifndef RUN_NEEDS_H
#define RUN_NEEDS_H

#include <stdbool.h>

struct needs {
    bool is_static;
    bool address_sanitizer;
    bool is_for_other_mpi; /* it names a library with MPICH's ABI or the standard one */
};

/* Looks `program` up as execvp() does. All is zero for a script, or for a file that cannot be read. */
struct needs read_needs(const char *program);

#endif
