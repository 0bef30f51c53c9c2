/* The process's one budget of pinned bytes. Any thread may use it. */
#ifndef LMI_BUDGET_H
#define LMI_BUDGET_H

#include "lmngr/core/error.h"

/* The least of LMNGR_MAX_PINNED, any cap, and RLIMIT_MEMLOCK where that binds this process; else SIZE_MAX. */
LMI_SHARED size_t lmi_budget_limit(void);

/* Keeps the limit at or below 1/divisor of the lock limit, for a process that shares it with a host MPI. */
LMI_SHARED void lmi_budget_share(unsigned divisor);

LMI_SHARED size_t lmi_budget_used(void);

/* RLIMIT_MEMLOCK, or SIZE_MAX if that is unlimited or the process is exempt. */
LMI_SHARED size_t lmi_lock_limit(void);

/* Whether an owner that has `held` bytes charged could add `more`, with the errors of a charge. Charges nothing. */
lmngr_status lmi_budget_check(size_t held, size_t more);

/* LMNGR_ERR_LIMIT if the bytes can never fit, LMNGR_ERR_EXHAUSTED if they do not fit now. */
lmngr_status lmi_budget_charge(size_t bytes);
void lmi_budget_refund(size_t bytes);

#endif
