/* Failure messages and warnings, and the checking of structs that can grow. */
#ifndef LMI_ERROR_H
#define LMI_ERROR_H

#include "lmngr/core/base.h"
#include <lmngr/status.h>

enum { LMI_ERROR_BYTES = 512 };

/* Sets what lmngr_last_error() returns, which may itself be an argument. Keeps errno, and understands %m. */
LMI_SHARED __attribute__((cold, format(printf, 1, 2))) void lmi_set_error(const char *format, ...);

/* `return LMI_FAIL(LMNGR_ERR_ARG, "cause; remedy")`. A macro, so that static analysis sees the status. */
#define LMI_FAIL(status, ...) (lmi_set_error(__VA_ARGS__), (status))

/* Prints "lmngr: " and one line to stderr. Only for what the user must see. */
LMI_SHARED __attribute__((cold, format(printf, 1, 2))) void lmi_warn(const char *format, ...);

/* Copies a caller's struct that starts with its own size into `ours`, zeroing the fields that it lacks; NULL gives
 * all zeros. Fails if its size is unset, or if it comes from a later release and sets a field that this one lacks. */
LMI_SHARED lmngr_status lmi_read_struct(void *ours, size_t our_size, const void *theirs, const char *type_name);

/* Fills as much of a caller's struct as its leading size allows, and leaves that size as it is. */
LMI_SHARED lmngr_status lmi_write_struct(void *theirs, const void *ours, size_t our_size, const char *type_name);

#endif
