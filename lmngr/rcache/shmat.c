#include "lmngr/rcache/shmat.h"

#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/releases.h"
#include <errno.h>

/* From UCX's public <ucm/api/ucm.h>. A positive priority runs after the system call. */
enum { UCM_SHMAT = 1 << 3, UCM_NO_INSTALL = 1 << 24, UCM_AFTER = 1 };
struct ucm_shmat {
    void *result;
    int id;
    const void *addr;
    int flags;
};
typedef void ucm_handler(int type, struct ucm_shmat *event, void *arg);

static void (*ucm_unset)(int events, ucm_handler *handler, void *arg);

void lmi_shmat_replaced(int id, void *addr)
{
    int saved_errno = errno;
    struct shmid_ds segment;
    uintptr_t start = (uintptr_t)addr;
    uintptr_t end = lmi_mapping_end(start); /* unlike the segment's size, this includes the last huge page */
    if (end == 0)
        end = shmctl(id, IPC_STAT, &segment) == 0 ? lmi_page_up(start + segment.shm_segsz) : UINTPTR_MAX;
    lmi_releases_announce(start, end);
    errno = saved_errno;
}

static void told_by_ucx(int type, struct ucm_shmat *event, void *arg)
{
    (void)arg;
    if (type == UCM_SHMAT && event->result != (void *)-1 && (event->flags & SHM_REMAP))
        lmi_shmat_replaced(event->id, event->result);
}

void lmi_shmat_listen_to_ucx(void)
{
    int8_t (*set)(int events, int priority, ucm_handler *handler, void *arg) =
        dlsym(RTLD_DEFAULT, "ucm_set_event_handler");
    if (set && set(UCM_SHMAT | UCM_NO_INSTALL, UCM_AFTER, told_by_ucx, NULL) == 0)
        ucm_unset = dlsym(RTLD_DEFAULT, "ucm_unset_event_handler");
}

__attribute__((destructor)) static void stop_listening(void)
{
    if (ucm_unset)
        ucm_unset(UCM_SHMAT, told_by_ucx, NULL);
}
