#include "bcol/reduce/vector.h"

const struct bcol_kernels bcol_kernels_avx512 = {KERNEL_TABLE};
