#include "lmngr/mpool/collapse.h"

#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static bool system_allows;

/* MADV_COLLAPSE ignores the administrator's "never", so we honour it ourselves. */
static void ask_system(void)
{
    char modes[64];
    system_allows =
        lmi_read_text("/sys/kernel/mm/transparent_hugepage/enabled", modes, sizeof modes) && !strstr(modes, "[never]");
}

bool lmi_collapse_allowed(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_system);
    size_t wanted;
    return system_allows && lmi_option(LMI_OPT_COLLAPSE, &wanted) == LMNGR_OK && wanted;
}

bool lmi_collapse(const void *addr, size_t len)
{
    uintptr_t start = lmi_align_up((uintptr_t)addr, LMI_HUGE_PAGE);
    uintptr_t end = lmi_align_down((uintptr_t)addr + len, LMI_HUGE_PAGE);
    int saved_errno = errno;
    bool done =
        start && start < end && lmi_collapse_allowed() && madvise((void *)start, end - start, MADV_COLLAPSE) == 0;
    errno = saved_errno;
    return done;
}
