/* shmat() with SHM_REMAP replaces watched memory and raises no event, so lmngr wraps that one function. */
#ifndef LMI_SHMAT_H
#define LMI_SHMAT_H

#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

LMI_SHARED void lmi_shmat_replaced(int id, void *addr);

/* UCX overwrites the code of the first shmat that follows it in the search order, which may be ours. If it is loaded,
 * this asks it to tell us instead, without making it patch anything. Call it once. */
void lmi_shmat_listen_to_ucx(void);

/* Inline, because RTLD_NEXT means "after the library that asks". */
static inline __attribute__((always_inline)) void *lmi_shmat(int id, const void *addr, int flags)
{
    void *symbol = dlsym(RTLD_NEXT, "shmat");
    void *(*next)(int, const void *, int);
    memcpy(&next, &symbol, sizeof next);
    void *attached = next ? next(id, addr, flags) : (void *)syscall(SYS_shmat, id, addr, flags);
    if (attached != (void *)-1 && (flags & SHM_REMAP))
        lmi_shmat_replaced(id, attached);
    return attached;
}

/* For each library that may come before libc in the search order. Export it with no symbol version. It is weak so
 * that a static link may have another. */
#define LMI_DEFINE_SHMAT()                                                                                             \
    __attribute__((weak, visibility("default"))) void *shmat(int shmid, const void *shmaddr, int shmflg)               \
    {                                                                                                                  \
        return lmi_shmat(shmid, shmaddr, shmflg);                                                                      \
    }

#endif
