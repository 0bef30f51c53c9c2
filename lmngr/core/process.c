#include "lmngr/core/process.h"

#include <errno.h>
#include <fcntl.h>
#include <lmngr/lmngr.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

const char *lmngr_version(void)
{
    return LMI_VERSION;
}

size_t lmi_page_size(void)
{
    return (size_t)getpagesize();
}

bool lmi_read_text(const char *path, char *text, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t len = read(fd, text, capacity - 1);
    close(fd);
    if (len <= 0)
        return false;
    text[text[len - 1] == '\n' ? len - 1 : len] = '\0';
    return true;
}

bool lmi_in_first_user_namespace(bool if_unknown)
{
    static const ino_t first = 0xeffffffd; /* the kernel's PROC_USER_INIT_INO */
    struct stat link;
    if (stat("/proc/self/ns/user", &link) == 0)
        return link.st_ino == first;
    bool kernel_has_none = errno == ENOENT && access("/proc/self/ns", F_OK) == 0;
    return kernel_has_none || if_unknown;
}

int lmi_start_thread(pthread_t *thread, void *(*run)(void *), void *arg)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}
