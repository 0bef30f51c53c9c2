#include "lmngr/nc/nc.h"

#include "lmngr/core/budget.h"
#include "lmngr/core/process.h"
#include "lmngr/nc/advice.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define ABANDONED (SIZE_MAX / 2 + 1)

enum { WORDS_BYTES = 64 };

lmngr_status lmngr_nc_create(const lmngr_nc_ops *ops, void *arg, lmngr_nc **nc)
{
    static atomic_uint serial;
    if (!ops || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_create: ops or the output is NULL");
    lmngr_nc_ops ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, ops, "lmngr_nc_ops");
    if (status != LMNGR_OK)
        return status;
    if (!ours.reg || !ours.dereg)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_ops needs both reg and dereg");
    if (ours.flags & ~(size_t)(LMNGR_NC_THREAD_SAFE | LMNGR_NC_NO_PIN | LMNGR_NC_DEVICE_MEMORY))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_ops.flags is %#zx, which has bits that this release lacks",
                        ours.flags);
    const char *name = ours.name ? ours.name : "unnamed";
    lmngr_nc *made = calloc(1, sizeof *made + strlen(name) + 1);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for context \"%s\"", name);
    made->ops = ours;
    made->ops.name = memcpy(made->name, name, strlen(name) + 1);
    made->ops.max_reg_bytes = ours.max_reg_bytes ? ours.max_reg_bytes : SIZE_MAX;
    made->arg = arg;
    made->serial = serial++;
    made->turn_forks = made->forks = lmi_fork_count();
    pthread_mutex_init(&made->turn, NULL);
    *nc = made;
    return LMNGR_OK;
}

static bool belongs_to_parent(const lmngr_nc *nc)
{
    return nc->kernel_owned && nc->forks != lmi_fork_count();
}

static void free_context(lmngr_nc *nc)
{
    if (nc->ops.destroy && !belongs_to_parent(nc))
        nc->ops.destroy(nc->arg);
    pthread_mutex_destroy(&nc->turn);
    free(nc);
}

static void settle_holders(const lmngr_nc *nc)
{
    void (*settle)(void) = nc->settle;
    if (nc->users > 0 && settle)
        settle();
}

lmngr_status lmngr_nc_destroy(lmngr_nc *nc)
{
    if (!nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_destroy: the context is NULL");
    settle_holders(nc);
    if (nc->users > 0)
        return LMI_FAIL(LMNGR_ERR_STATE,
                        "context \"%s\" is in use; remove it from every pool and cache, give back what they lent "
                        "before that, and destroy any team that was given such a pool",
                        nc->name);
    free_context(nc);
    return LMNGR_OK;
}

void lmi_nc_abandon(lmngr_nc *nc)
{
    settle_holders(nc);
    if (atomic_fetch_or(&nc->users, ABANDONED) == 0)
        free_context(nc);
}

const char *lmngr_nc_name(const lmngr_nc *nc)
{
    return nc ? nc->name : "";
}

void lmi_nc_hold(lmngr_nc *nc)
{
    nc->users++;
}

void lmi_nc_drop(lmngr_nc *nc)
{
    if (--nc->users == ABANDONED)
        free_context(nc);
}

void lmi_nc_let_go(lmngr_nc *nc)
{
    settle_holders(nc);
    lmi_nc_drop(nc);
}

size_t lmi_nc_pinned_cost(const lmngr_nc *nc, size_t len)
{
    return nc->ops.flags & LMNGR_NC_NO_PIN ? 0 : lmi_max(len, lmi_align_up(len, lmi_page_size()));
}

size_t lmi_region_cost(const lmngr_nc *nc, const lmngr_region *region)
{
    return region->kind == LMNGR_MEMORY_HOST ? lmi_nc_pinned_cost(nc, region->len) : 0;
}

/* The thread that had the turn at a fork does not exist in the child. */
static void renew_turn(lmngr_nc *nc)
{
    unsigned now = lmi_fork_count(), renewing = ~now, seen;
    while ((seen = nc->turn_forks) != now) {
        if (seen != renewing && atomic_compare_exchange_strong(&nc->turn_forks, &seen, renewing)) {
            pthread_mutex_init(&nc->turn, NULL);
            nc->turn_forks = now;
        }
    }
}

static void take_turn(lmngr_nc *nc)
{
    if (nc->ops.flags & LMNGR_NC_THREAD_SAFE)
        return;
    renew_turn(nc);
    pthread_mutex_lock(&nc->turn);
}

static void end_turn(lmngr_nc *nc)
{
    if (!(nc->ops.flags & LMNGR_NC_THREAD_SAFE))
        pthread_mutex_unlock(&nc->turn);
}

/* `room` holds the words for a plain errno. */
static const char *words_for(const lmngr_nc *nc, int error, char room[static WORDS_BYTES])
{
    const char *own = nc->ops.error_text ? nc->ops.error_text(nc->arg, error) : NULL;
    return own ? own : strerror_r(error, room, WORDS_BYTES);
}

static const char *kind_name(const lmngr_region *region)
{
    return region->kind == LMNGR_MEMORY_DMABUF ? "a dma-buf" : "device memory";
}

lmngr_status lmi_region_check_kind(const lmngr_region *region)
{
    if (region->kind > LMNGR_MEMORY_DMABUF)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_region.kind is %zu, which is not an LMNGR_MEMORY_ value", region->kind);
    if (region->kind != LMNGR_MEMORY_DMABUF)
        return LMNGR_OK;
    struct stat file;
    if (fstat(region->fd, &file) != 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the dma-buf's descriptor, %d, is not open", region->fd);
    size_t size = (size_t)file.st_size; /* 0 before Linux 5.3 */
    if (size != 0 && (region->offset > size || region->len > size - region->offset))
        return LMI_FAIL(LMNGR_ERR_ARG, "dma-buf %d has %zu bytes, too few for %zu at offset %zu", region->fd, size,
                        region->len, region->offset);
    if (region->addr && ((uintptr_t)region->addr - region->offset) % lmi_page_size() != 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the dma-buf's address, %p, must lie as far into a page as its offset, %zu",
                        region->addr, region->offset);
    return LMNGR_OK;
}

static lmngr_status explain_refusal(const lmngr_nc *nc, const lmngr_region *region, int error)
{
    char advice[256], room[WORDS_BYTES];
    lmi_nc_advise(nc, region, error, advice, sizeof advice);
    const char *words = words_for(nc, error, room);
    errno = error;
    return LMI_FAIL(LMNGR_ERR_REGISTER, "context \"%s\" refused to register %zu bytes at %p: %s%s", nc->name,
                    region->len, region->addr, words, advice);
}

lmngr_status lmi_nc_register(lmngr_nc *nc, const lmngr_region *region, void **handle)
{
    if (belongs_to_parent(nc)) {
        errno = EPERM;
        return LMI_FAIL(LMNGR_ERR_REGISTER, "context \"%s\" belongs to the parent process; make one after the fork",
                        nc->name);
    }
    if (region->kind != LMNGR_MEMORY_HOST && !(nc->ops.flags & LMNGR_NC_DEVICE_MEMORY)) {
        errno = EOPNOTSUPP;
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "context \"%s\" takes only host memory, and the %zu bytes at %p are %s; use another context, "
                        "or stage through host memory",
                        nc->name, region->len, region->addr, kind_name(region));
    }
    size_t cost = lmi_region_cost(nc, region);
    lmngr_status status = lmi_budget_charge(cost);
    if (status != LMNGR_OK)
        return status;
    void *made = NULL;
    take_turn(nc);
    int error = abs(nc->ops.reg(nc->arg, region, &made));
    end_turn(nc);
    if (error == 0 && made) {
        lmi_nc_hold(nc);
        *handle = made;
        return LMNGR_OK;
    }
    lmi_budget_refund(cost);
    if (error != 0)
        return explain_refusal(nc, region, error);
    errno = EINVAL;
    return LMI_FAIL(LMNGR_ERR_REGISTER, "context \"%s\" reported success but gave a NULL handle", nc->name);
}

lmngr_status lmi_nc_deregister_region(lmngr_nc *nc, void *handle, const lmngr_region *region)
{
    take_turn(nc);
    int error = belongs_to_parent(nc) ? 0 : abs(nc->ops.dereg(nc->arg, handle));
    end_turn(nc);
    if (error == 0) {
        lmi_budget_refund(lmi_region_cost(nc, region));
    } else {
        char room[WORDS_BYTES];
        lmi_set_error("context \"%s\" refused to deregister %zu bytes: %s; they will not be used again", nc->name,
                      region->len, words_for(nc, error, room));
        errno = error;
    }
    lmi_nc_drop(nc);
    return error == 0 ? LMNGR_OK : LMNGR_ERR_REGISTER;
}
