#include "bcol/reduce/vector.h"

const struct bcol_kernels bcol_kernels_portable = {KERNEL_TABLE};
