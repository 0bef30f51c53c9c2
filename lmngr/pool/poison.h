/* Tells AddressSanitizer and Valgrind which memory the program may touch. */
#ifndef LMI_POISON_H
#define LMI_POISON_H

#include "lmngr/core/base.h"

/* True if the program runs under either, however lmngr itself was built. */
bool lmi_poison_wanted(void);

void lmi_poison(void *addr, size_t len);
void lmi_unpoison(void *addr, size_t len);

#endif
