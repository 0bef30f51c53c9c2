#include "lmngr/rcache/wrappers.h"

#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/releases.h"
#include <errno.h>

/* From UCX's public <ucm/api/ucm.h>. A positive priority runs after the system call. */
enum { UCM_SHMAT = 1 << 3, UCM_MADVISE = 1 << 6, UCM_NO_INSTALL = 1 << 24, UCM_AFTER = 1 };
union ucm_event {
    struct {
        void *result;
        int id;
        const void *addr;
        int flags;
    } shmat;
    struct {
        int result;
        void *addr;
        size_t len;
        int advice;
    } madvise;
};
typedef void ucm_handler(int type, union ucm_event *event, void *arg);

static void (*ucm_unset)(int events, ucm_handler *handler, void *arg);
static _Thread_local volatile bool was_told; /* volatile, since libc declares that its functions do not call back */

void lmi_pages_replaced(void *addr, size_t len)
{
    was_told = true;
    if (len == 0)
        return;
    int saved_errno = errno;
    uintptr_t start = (uintptr_t)addr, end = len == LMI_WHOLE_MAPPING ? lmi_mapping_end(start) : start + len;
    lmi_releases_announce(start, end > start && lmi_page_up(end) ? lmi_page_up(end) : UINTPTR_MAX);
    errno = saved_errno;
}

static void told_by_ucx(int type, union ucm_event *event, void *arg)
{
    (void)arg;
    if (type == UCM_SHMAT && (event->shmat.flags & SHM_REMAP))
        lmi_pages_replaced(event->shmat.result, event->shmat.result == (void *)-1 ? 0 : LMI_WHOLE_MAPPING);
    else if (type == UCM_MADVISE && event->madvise.advice == LMI_MADV_GUARD_INSTALL)
        lmi_pages_replaced(event->madvise.addr, event->madvise.len);
}

/* UCX overwrites the code of the first definitions that follow it in the search order, which may be the wrappers. If it
 * is loaded, this asks it to tell us instead, without making it patch anything. */
static void listen_to_ucx(void)
{
    int8_t (*set)(int events, int priority, ucm_handler *handler, void *arg) =
        dlsym(RTLD_DEFAULT, "ucm_set_event_handler");
    if (set && set(UCM_SHMAT | UCM_MADVISE | UCM_NO_INSTALL, UCM_AFTER, told_by_ucx, NULL) == 0)
        ucm_unset = dlsym(RTLD_DEFAULT, "ucm_unset_event_handler");
}

__attribute__((destructor)) static void stop_listening(void)
{
    if (ucm_unset)
        ucm_unset(UCM_SHMAT | UCM_MADVISE, told_by_ucx, NULL);
}

/* Makes one call of each that changes nothing, through the definitions that the program itself would get. */
bool lmi_wrappers_are_reached(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, listen_to_ucx);
    void *program = dlopen(NULL, RTLD_LAZY);
    __typeof__(&shmat) attach = program ? dlsym(program, "shmat") : NULL;
    __typeof__(&madvise) advise = program ? dlsym(program, "madvise") : NULL;
    if (program)
        dlclose(program);
    was_told = false;
    (attach ? attach : shmat)(-1, NULL, SHM_REMAP);
    bool shmat_is_seen = was_told;
    was_told = false;
    (advise ? advise : madvise)(NULL, 0, LMI_MADV_GUARD_INSTALL);
    return shmat_is_seen && was_told;
}
