#ifndef LMI_ADVICE_H
#define LMI_ADVICE_H

#include "lmngr/nc/nc.h"

/* Writes "; " and the likely remedy for a context's refusal of the region, or "" if none is known. */
void lmi_nc_advise(const lmngr_nc *nc, const lmngr_region *region, int error, char *advice, size_t capacity);

#endif
