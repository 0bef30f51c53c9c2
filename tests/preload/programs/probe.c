/* Uses MPI only if the process has it, which it learns from a weak reference or, with PROBE_BY_NAME, from dlsym(). */
#include <dlfcn.h>
#include <stdio.h>

int MPI_Init(int *argc, char ***argv) __attribute__((weak));

int probe(void)
{
#ifdef PROBE_BY_NAME
    __typeof__(&MPI_Init) init = (__typeof__(init))dlsym(RTLD_DEFAULT, "MPI_Init");
    return init ? init(NULL, NULL) : puts("serial") < 0;
#else
    return MPI_Init ? MPI_Init(NULL, NULL) : puts("serial") < 0;
#endif
}
