#include "lmngr/core/budget.h"

#include "lmngr/core/fork.h"
#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include <linux/capability.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NOT_ASKED = -1 };

static atomic_size_t used;
static atomic_uint share = 1;
static atomic_int in_first_namespace = NOT_ASKED;

struct limit {
    size_t bytes;
    size_t lock_limit; /* SIZE_MAX if it is LMNGR_MAX_PINNED that binds */
};

/* A child inherits no pins. */
static void start_afresh(void)
{
    used = 0;
    in_first_namespace = NOT_ASKED;
}

LMI_ON_FORK(LMI_FORK_LEAVES, NULL, NULL, start_afresh)

/* The kernel honours CAP_IPC_LOCK only in the first user namespace, so root in a rootless container is not exempt. */
static bool is_exempt(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {{0}};
    if (syscall(SYS_capget, &header, sets) != 0 || !(sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)))
        return false;
    if (in_first_namespace == NOT_ASKED)
        in_first_namespace = lmi_in_first_user_namespace(true);
    return in_first_namespace;
}

size_t lmi_lock_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY || is_exempt())
        return SIZE_MAX;
    return limit.rlim_cur;
}

/* Fills in the limit even if LMNGR_MAX_PINNED is bad. */
static lmngr_status find_limit(struct limit *limit)
{
    size_t lock_limit = lmi_lock_limit(), option = 0;
    *limit = (struct limit){lock_limit == SIZE_MAX ? SIZE_MAX : lock_limit / share, lock_limit};
    lmngr_status status = lmi_option(LMI_OPT_MAX_PINNED, &option);
    if (option != 0 && option < limit->bytes)
        *limit = (struct limit){option, SIZE_MAX};
    return status;
}

size_t lmi_budget_limit(void)
{
    struct limit limit;
    (void)find_limit(&limit);
    return limit.bytes;
}

void lmi_budget_share(unsigned divisor)
{
    share = divisor ? divisor : 1;
}

size_t lmi_budget_used(void)
{
    return used;
}

static lmngr_status refuse(const struct limit *limit, size_t needed, size_t others)
{
    lmngr_status status = needed > limit->bytes ? LMNGR_ERR_LIMIT : LMNGR_ERR_EXHAUSTED;
    char need[128], part[64] = "";
    int len = snprintf(need, sizeof need, "%zu bytes must be pinned over all contexts", needed);
    if (others > 0)
        snprintf(need + len, sizeof need - (size_t)len, ", beside %zu pinned already", others);
    if (limit->lock_limit == SIZE_MAX)
        return LMI_FAIL(status, "%s, but LMNGR_MAX_PINNED allows %zu; raise it or register less", need, limit->bytes);
    if (limit->bytes != limit->lock_limit)
        snprintf(part, sizeof part, ", of which lmngr takes at most %zu", limit->bytes);
    return LMI_FAIL(status,
                    "%s, but the lock limit (RLIMIT_MEMLOCK) is %zu bytes%s; raise it with `ulimit -l`, memlock in "
                    "/etc/security/limits.conf, systemd's LimitMEMLOCK or `docker run --ulimit memlock=-1`",
                    need, limit->lock_limit, part);
}

static bool fits(const struct limit *limit, size_t charged, size_t more)
{
    return more <= limit->bytes && charged <= limit->bytes - more;
}

lmngr_status lmi_budget_check(size_t held, size_t more)
{
    if (more == 0)
        return LMNGR_OK;
    struct limit limit;
    lmngr_status status = find_limit(&limit);
    size_t charged = used;
    if (status != LMNGR_OK || fits(&limit, charged, more))
        return status;
    return refuse(&limit, held + lmi_min(more, SIZE_MAX - held), charged - lmi_min(charged, held));
}

lmngr_status lmi_budget_charge(size_t bytes)
{
    if (bytes == 0)
        return LMNGR_OK;
    struct limit limit;
    lmngr_status status = find_limit(&limit);
    if (status != LMNGR_OK)
        return status;
    size_t charged = used;
    do {
        if (!fits(&limit, charged, bytes))
            return refuse(&limit, bytes, charged);
    } while (!atomic_compare_exchange_weak(&used, &charged, charged + bytes));
    return LMNGR_OK;
}

void lmi_budget_refund(size_t bytes)
{
    /* A child may give back what its parent was charged for. */
    size_t charged = used;
    while (!atomic_compare_exchange_weak(&used, &charged, charged - lmi_min(charged, bytes)))
        ;
}
