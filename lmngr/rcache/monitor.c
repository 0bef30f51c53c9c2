#include "lmngr/rcache/monitor.h"

#include "lmngr/core/fork.h"
#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/releases.h"
#include "lmngr/rcache/userfaultfd.h"
#include "lmngr/rcache/wrappers.h"
#include <errno.h>
#include <fcntl.h>
#include <lmngr/rcache.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

enum { FEATURE_EXACT_ADDRESS = 1 << 11, STOP_PATIENCE_NS = 1000000000 };

static struct {
    pthread_mutex_t lock; /* guards starting and stopping; the monitor's thread never takes it */
    size_t users;
    pid_t pid; /* of the process whose thread runs, or 0 */
    bool unloading;
    pthread_t thread;
    sem_t started;
    int fd, stop_fd;
    atomic_int usable_fd; /* fd while events are sure to be read, or -1 */
} monitor = {.lock = PTHREAD_MUTEX_INITIALIZER, .usable_fd = -1};

/* Here, so that a static link that takes the monitor takes the wrappers too. */
LMI_DEFINE_WRAPPERS(lmi_pages_replaced)

/* Before Linux 5.15 the kernel kept a flag, not a count, of unread events, so lmi_monitor_quiet() could be wrong. A
 * feature of 5.18 vouches for a vendor's older kernel. */
static bool counts_events(uint64_t features)
{
    struct utsname system;
    if (features & FEATURE_EXACT_ADDRESS)
        return true;
    if (uname(&system) != 0)
        return false;
    char *rest;
    long major = strtol(system.release, &rest, 10);
    return major > 5 || (major == 5 && strtol(rest + 1, NULL, 10) >= 15);
}

static int open_userfaultfd(void)
{
    int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
    if (fd < 0)
        return -1;
    struct uffdio_api api = {
        .api = UFFD_API, .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
    if (ioctl(fd, UFFDIO_API, &api) == 0 && (api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP) &&
        counts_events(api.features))
        return fd;
    close(fd);
    return -1;
}

lmngr_status lmi_monitor_wanted(bool *wanted)
{
    size_t on = 0, even_late = 0;
    lmngr_status status = lmi_option(LMI_OPT_MONITOR, &on);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_MONITOR_LATE, &even_late);
    *wanted = on && (lmi_wrappers_are_reached() || even_late);
    return status;
}

bool lmngr_monitor_available(void)
{
    bool wanted;
    if (lmi_monitor_wanted(&wanted) != LMNGR_OK || !wanted || !lmi_mapping_end((uintptr_t)&wanted))
        return false;
    int fd = open_userfaultfd();
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

static void record(const struct uffd_msg *event)
{
    if (event->event == UFFD_EVENT_REMAP)
        lmi_releases_add(event->arg.remap.from, event->arg.remap.from + event->arg.remap.len);
    else if (event->event == UFFD_EVENT_UNMAP || event->event == UFFD_EVENT_REMOVE)
        lmi_releases_add(event->arg.remove.start, event->arg.remove.end);
}

static bool read_events(void)
{
    struct uffd_msg events[LMI_RELEASES_AT_ONCE];
    lmi_releases_begin();
    ssize_t got = read(monitor.fd, events, sizeof events);
    bool alive = got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
    for (ssize_t i = 0; i < got / (ssize_t)sizeof *events; i++)
        record(&events[i]);
    lmi_releases_end();
    return alive;
}

/* Any thread that releases watched memory waits for this one, perhaps holding malloc's locks or a cache's. */
static void *serve(void *unused)
{
    struct pollfd polled[] = {{.fd = monitor.fd, .events = POLLIN}, {.fd = monitor.stop_fd, .events = POLLIN}};
    pthread_setname_np(pthread_self(), "lmngr-monitor");
    sem_post(&monitor.started);
    for (;;) {
        if (poll(polled, LMI_COUNT(polled), -1) <= 0)
            continue;
        if (polled[0].revents && !read_events())
            break;
        if (polled[1].revents) {
            atomic_store(&monitor.usable_fd, -1);
            close(monitor.fd); /* first, since a thread's exit releases memory too */
            return unused;
        }
    }
    /* The program has closed our descriptor, and nothing is watched any more. */
    atomic_store(&monitor.usable_fd, -1);
    return unused;
}

static void start(void)
{
    monitor.fd = open_userfaultfd();
    if (monitor.fd < 0)
        return;
    monitor.stop_fd = eventfd(0, EFD_CLOEXEC);
    sem_init(&monitor.started, 0, 0);
    if (monitor.stop_fd < 0 || lmi_start_thread(&monitor.thread, serve, NULL) != 0) {
        close(monitor.fd);
        if (monitor.stop_fd >= 0)
            close(monitor.stop_fd);
        return;
    }
    /* A starting thread may allocate, so nothing is watched until this one has started. */
    while (sem_wait(&monitor.started) != 0)
        continue;
    monitor.pid = getpid();
    atomic_store(&monitor.usable_fd, monitor.fd);
}

static int watch(int fd, uintptr_t start, uintptr_t end)
{
    struct uffdio_register request = {.range = {start, end - start}, .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(fd, UFFDIO_REGISTER, &request) == 0 ? 0 : errno;
}

/* The range may have been mapped anew and be another userfaultfd's, which many kernels would let us cancel. Watching
 * it first fails in just that case. */
static void unwatch(int fd, uintptr_t start, uintptr_t end)
{
    if (watch(fd, start, end) == 0)
        ioctl(fd, UFFDIO_UNREGISTER, &(struct uffdio_range){start, end - start});
}

/* An empty request is invalid, but the kernel first refuses any request while an event is on its way. */
static int probe(int fd)
{
    struct uffdio_writeprotect nothing = {.mode = 0};
    return ioctl(fd, UFFDIO_WRITEPROTECT, &nothing) == 0 ? 0 : errno;
}

static bool await_quiet(int fd, uint64_t patience_ns)
{
    int answer = probe(fd);
    if (answer == EAGAIN) {
        uint64_t deadline = lmi_now_ns() + patience_ns;
        unsigned round = 0;
        do {
            lmi_give_way(&round);
            answer = probe(fd);
        } while (answer == EAGAIN && lmi_now_ns() < deadline);
    }
    return answer == EINVAL;
}

/* Closing is not enough. A child made by a raw clone keeps the descriptor open, and then releasing anything still
 * watched, such as a mapping that moved or grew, would wait for ever. */
static void stop(void)
{
    int fd = atomic_exchange(&monitor.usable_fd, -1);
    if (fd >= 0) {
        lmi_each_watched_mapping(unwatch, fd);
        await_quiet(fd, STOP_PATIENCE_NS);
    }
    if (eventfd_write(monitor.stop_fd, 1) == 0) {
        pthread_join(monitor.thread, NULL);
        close(monitor.stop_fd);
    } else {
        pthread_detach(monitor.thread);
    }
    monitor.pid = 0;
}

static void lock(void)
{
    pthread_mutex_lock(&monitor.lock);
}

static void unlock(void)
{
    pthread_mutex_unlock(&monitor.lock);
}

/* The child's mappings are not watched, and its copy of the descriptor would act on the parent's. */
static void forget_in_child(void)
{
    if (atomic_exchange(&monitor.usable_fd, -1) >= 0) {
        close(monitor.fd);
        close(monitor.stop_fd);
    }
    monitor.users = 0;
    monitor.pid = 0;
    unlock();
}

LMI_ON_FORK(LMI_FORK_MONITOR, lock, unlock, forget_in_child)

bool lmi_monitor_acquire(void)
{
    lock();
    if (!monitor.pid && !monitor.unloading)
        start();
    bool running = monitor.pid != 0;
    monitor.users += running;
    unlock();
    return running;
}

void lmi_monitor_release(void)
{
    lock();
    if (--monitor.users == 0 && monitor.pid)
        stop();
    unlock();
}

/* The thread's code is about to go. Caches that live on, as at exit, find no monitor and stop caching. */
__attribute__((destructor)) static void stop_at_unload(void)
{
    lock();
    monitor.unloading = true;
    if (monitor.pid == getpid())
        stop();
    unlock();
}

bool lmi_monitor_running(void)
{
    int answer = probe(atomic_load(&monitor.usable_fd));
    return answer == EINVAL || answer == EAGAIN;
}

bool lmi_monitor_quiet(void)
{
    return probe(atomic_load(&monitor.usable_fd)) == EINVAL;
}

bool lmi_monitor_await_quiet(uint64_t patience_ns)
{
    return await_quiet(atomic_load(&monitor.usable_fd), patience_ns);
}

int lmi_monitor_watch(uintptr_t start, uintptr_t end)
{
    return watch(atomic_load(&monitor.usable_fd), start, end);
}

void lmi_monitor_unwatch(uintptr_t start, uintptr_t end)
{
    unwatch(atomic_load(&monitor.usable_fd), start, end);
}
