/* Built as libcuda.so.1, this makes a host look as if it took GPU buffers and a runtime were loaded. */
#include <stdlib.h>

int MPIX_Query_cuda_support(void)
{
    return getenv("TEST_HOST_TAKES_GPU_BUFFERS") != NULL;
}
