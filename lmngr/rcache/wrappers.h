/* Two calls replace watched pages and raise no userfaultfd event: shmat() with SHM_REMAP, and madvise() with
 * MADV_GUARD_INSTALL. So lmngr wraps libc's functions for those, and caches no ordinary memory where calls miss the
 * wrappers. It also listens to UCX, whose hooks can overwrite them. */
#ifndef LMI_WRAPPERS_H
#define LMI_WRAPPERS_H

#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LMI_MADV_GUARD_INSTALL = 102, LMI_SYS_PROCESS_MADVISE = 440 };

/* glibc has it from 2.36 on. */
#if !__GLIBC_PREREQ(2, 36)
ssize_t process_madvise(int pid_fd, const struct iovec *iov, size_t count, int advice, unsigned flags);
#endif

/* As a length: up to the end of the mapping. */
#define LMI_WHOLE_MAPPING SIZE_MAX

/* What a wrapper calls after either of the two, with a length of 0 if nothing was replaced. Keeps errno. */
LMI_SHARED void lmi_pages_replaced(void *addr, size_t len);

/* Whether the program's calls of both functions lead to lmi_pages_replaced(). They do not if this library comes after
 * libc in the search order, as after dlopen(), unless one that comes before passes them on. */
bool lmi_wrappers_are_reached(void);

/* For each library that may come before libc in the search order; `tell` is or calls lmi_pages_replaced(). Export the
 * functions with no symbol version. They are weak so that a static link may have others. An allocator calls madvise()
 * under its locks, so the next definitions are looked up beforehand. */
#define LMI_DEFINE_WRAPPERS(tell)                                                                                      \
    static __typeof__(&shmat) next_shmat;                                                                              \
    static __typeof__(&madvise) next_madvise;                                                                          \
    __attribute__((constructor(101))) static void find_wrapped_functions(void)                                         \
    {                                                                                                                  \
        void *found[] = {dlsym(RTLD_NEXT, "shmat"), dlsym(RTLD_NEXT, "madvise")};                                      \
        memcpy(&next_shmat, &found[0], sizeof next_shmat);                                                             \
        memcpy(&next_madvise, &found[1], sizeof next_madvise);                                                         \
    }                                                                                                                  \
    __attribute__((weak, visibility("default"))) void *shmat(int shmid, const void *shmaddr, int shmflg)               \
    {                                                                                                                  \
        void *attached =                                                                                               \
            next_shmat ? next_shmat(shmid, shmaddr, shmflg) : (void *)syscall(SYS_shmat, shmid, shmaddr, shmflg);      \
        if (shmflg & SHM_REMAP)                                                                                        \
            tell(attached, attached == (void *)-1 ? 0 : LMI_WHOLE_MAPPING);                                            \
        return attached;                                                                                               \
    }                                                                                                                  \
    __attribute__((weak, visibility("default"), no_sanitize("address", "thread"))) int madvise(void *addr, size_t len, \
                                                                                               int advice)             \
    {                                                                                                                  \
        int result = next_madvise ? next_madvise(addr, len, advice) : (int)syscall(SYS_madvise, addr, len, advice);    \
        if (advice == LMI_MADV_GUARD_INSTALL)                                                                          \
            tell(addr, len);                                                                                           \
        return result;                                                                                                 \
    }                                                                                                                  \
    __attribute__((weak, visibility("default"))) int posix_madvise(void *addr, size_t len, int advice)                 \
    {                                                                                                                  \
        int saved_errno = errno;                                                                                       \
        int error = advice == POSIX_MADV_DONTNEED || madvise(addr, len, advice) == 0 ? 0 : errno;                      \
        errno = saved_errno;                                                                                           \
        return error;                                                                                                  \
    }                                                                                                                  \
    __attribute__((weak, visibility("default"))) ssize_t process_madvise(int pid_fd, const struct iovec *iov,          \
                                                                         size_t count, int advice, unsigned flags)     \
    {                                                                                                                  \
        ssize_t result = syscall(LMI_SYS_PROCESS_MADVISE, pid_fd, iov, count, advice, flags);                          \
        for (size_t i = 0; advice == LMI_MADV_GUARD_INSTALL && (result >= 0 || errno == ENOMEM) && i < count; i++)     \
            tell(iov[i].iov_base, iov[i].iov_len);                                                                     \
        return result;                                                                                                 \
    }

#endif
