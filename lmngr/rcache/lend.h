/* For the holder of an entry over memory that it owns: lets other caches borrow the entry's registrations. */
#ifndef LMI_LEND_H
#define LMI_LEND_H

#include <lmngr/rcache.h>

void lmi_reg_lend(const lmngr_reg *reg);

/* Must come before the put. */
void lmi_reg_recall(const lmngr_reg *reg);

#endif
