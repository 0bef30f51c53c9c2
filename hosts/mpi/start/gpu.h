/* Whether a collective's buffers may be in GPU memory. */
#ifndef HOSTS_MPI_START_GPU_H
#define HOSTS_MPI_START_GPU_H

#include <stdbool.h>

/* Whether this machine has a GPU, and the host does not say that it refuses its buffers. */
bool dropin_host_may_see_gpu_memory(void);

#endif
