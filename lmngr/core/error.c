#include "lmngr/core/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct of ours will reach this size, so a larger one is an uninitialised field. */
enum { LARGEST_STRUCT = 4096 };

static _Thread_local char last_error[LMI_ERROR_BYTES];

const char *lmngr_last_error(void)
{
    return last_error[0] ? last_error : "no error";
}

const char *lmngr_status_name(lmngr_status status)
{
#define NAME(constant)                                                                                                 \
    case constant:                                                                                                     \
        return #constant
    switch (status) {
        NAME(LMNGR_OK);
        NAME(LMNGR_PENDING);
        NAME(LMNGR_ERR_ARG);
        NAME(LMNGR_ERR_STATE);
        NAME(LMNGR_ERR_EXHAUSTED);
        NAME(LMNGR_ERR_LIMIT);
        NAME(LMNGR_ERR_REGISTER);
        NAME(LMNGR_ERR_NOMEM);
        NAME(LMNGR_ERR_SYSTEM);
        NAME(LMNGR_ERR_UNSUPPORTED);
        NAME(LMNGR_ERR_NOT_FOUND);
        NAME(LMNGR_ERR_TIMEOUT);
        NAME(LMNGR_ERR_PEER);
        NAME(LMNGR_ERR_MISMATCH);
        NAME(LMNGR_ERR_TRUNCATED);
        NAME(LMNGR_ERR_ABORTED);
    }
#undef NAME
    return "unknown status";
}

void lmi_set_error(const char *format, ...)
{
    int saved_errno = errno;
    char message[LMI_ERROR_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    memcpy(last_error, message, strlen(message) + 1);
    errno = saved_errno;
}

void lmi_warn(const char *format, ...)
{
    char line[2 * LMI_ERROR_BYTES] = "lmngr: ";
    size_t len = strlen(line);
    va_list args;
    va_start(args, format);
    vsnprintf(line + len, sizeof line - len - 1, format, args);
    va_end(args);
    len = strlen(line);
    line[len++] = '\n';
    /* On an unbuffered stream, fprintf() takes 8 KiB of stack. */
    fwrite(line, 1, len, stderr);
}

static lmngr_status read_struct_size(const void *theirs, const char *type_name, size_t *size)
{
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST_STRUCT)
        return LMI_FAIL(LMNGR_ERR_ARG, "%s.struct_size is %zu; set it to sizeof(%s)", type_name, *size, type_name);
    return LMNGR_OK;
}

lmngr_status lmi_read_struct(void *ours, size_t our_size, const void *theirs, const char *type_name)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return LMNGR_OK;
    size_t their_size;
    lmngr_status status = read_struct_size(theirs, type_name, &their_size);
    if (status != LMNGR_OK)
        return status;
    for (size_t i = our_size; i < their_size; i++)
        if (((const char *)theirs)[i] != 0)
            return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                            "%s sets a field at byte %zu, which this release lacks; zero it or upgrade lmngr",
                            type_name, i);
    memcpy(ours, theirs, lmi_min(our_size, their_size));
    return LMNGR_OK;
}

lmngr_status lmi_write_struct(void *theirs, const void *ours, size_t our_size, const char *type_name)
{
    if (!theirs)
        return LMI_FAIL(LMNGR_ERR_ARG, "the %s to fill is NULL", type_name);
    size_t their_size;
    lmngr_status status = read_struct_size(theirs, type_name, &their_size);
    if (status != LMNGR_OK)
        return status;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, lmi_min(our_size, their_size));
    memcpy(theirs, &their_size, sizeof their_size);
    return LMNGR_OK;
}
