/* Tries each kernel feature in a child process, since a seccomp filter may answer by killing. */
#include "lmngr/core/error.h"
#include "lmngr/core/process.h"
#include "tools/info/sections.h"
#include "tools/info/writer.h"
#include <dlfcn.h>
#include <errno.h>
#include <linux/membarrier.h>
#include <lmngr/shm.h>
#include <lmngr/uring.h>
#include <lmngr/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
#if LMNGR_WITH_URING
#include <liburing.h>
#endif

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { PROBE_SECONDS = 10, HUGE_PAGE = 2 << 20 };

/* Probes free nothing: their process ends with them. */

static lmngr_status try_pool(lmngr_params params, lmngr_nc *nc, lmngr_block **block)
{
    params.struct_size = sizeof params;
    params.block_size = params.alignment = lmi_page_size();
    params.list_size = 1;
    params.huge_pages = params.huge_pages ? params.huge_pages : LMNGR_HUGE_OFF;
    lmngr_pool *pool;
    lmngr_block *unused;
    lmngr_status status = lmngr_create(&params, &pool);
    if (status != LMNGR_OK || (nc && (status = lmngr_append_nc(pool, nc)) != LMNGR_OK))
        return status;
    return lmngr_alloc(pool, block ? block : &unused);
}

static lmngr_status try_shared_memory(void)
{
    lmngr_nc *nc;
    lmngr_block *block;
    lmngr_shm_key key;
    size_t offset;
    void *view;
    lmngr_status status = lmngr_nc_create_shm(&nc);
    if (status != LMNGR_OK || (status = try_pool((lmngr_params){0}, nc, &block)) != LMNGR_OK ||
        (status = lmngr_shm_find(lmngr_block_addr(block), 1, &key, &offset)) != LMNGR_OK)
        return status;
    return lmngr_shm_attach(&key, &view);
}

static lmngr_status try_verbs(void)
{
    lmngr_nc *nc;
    size_t count;
    lmngr_status status = lmngr_nc_open_devices(NULL, &nc, 1, &count);
    return status == LMNGR_OK ? try_pool((lmngr_params){0}, nc, NULL) : status;
}

static lmngr_status try_uring(void)
{
    struct io_uring *ring = NULL;
#if LMNGR_WITH_URING
    static struct io_uring storage;
    if ((errno = -io_uring_queue_init(1, ring = &storage, 0)) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "io_uring_setup: %m");
#endif
    lmngr_nc *nc;
    lmngr_status status = lmngr_nc_from_ring(ring, 1, &nc);
    return status == LMNGR_OK ? try_pool((lmngr_params){0}, nc, NULL) : status;
}

static char *map_private(size_t len)
{
    char *range = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return range == MAP_FAILED ? LMI_FAIL(NULL, "mmap: %m") : range;
}

static lmngr_status try_monitor(void)
{
    lmngr_watch *watch;
    char *range = map_private(1);
    return range ? lmngr_watch_create(range, 1, NULL, NULL, &watch) : LMNGR_ERR_NOMEM;
}

/* Reading the parent is refused wherever one rank's reading another would be. */
static lmngr_status try_single_copy(void)
{
    static char source;
    char copy;
    if (process_vm_readv(getppid(), &(struct iovec){&copy, 1}, 1, &(struct iovec){&source, 1}, 1, 0) != 1)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "process_vm_readv: %m");
    return LMNGR_OK;
}

static lmngr_status try_huge_pages(void)
{
    return try_pool((lmngr_params){.huge_pages = LMNGR_HUGE_REQUIRE}, NULL, NULL);
}

static lmngr_status try_collapse(void)
{
    char *range = map_private(2 * HUGE_PAGE);
    if (!range)
        return LMNGR_ERR_NOMEM;
    char *page = memset((char *)lmi_align_up((uintptr_t)range, HUGE_PAGE), 1, HUGE_PAGE);
    return madvise(page, HUGE_PAGE, MADV_COLLAPSE) == 0 ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_SYSTEM, "MADV_COLLAPSE: %m");
}

static lmngr_status try_shared_huge_pages(void)
{
    lmngr_pool *pool;
    lmngr_params params = {.struct_size = sizeof params,
                           .block_size = HUGE_PAGE,
                           .list_size = 1,
                           .alignment = HUGE_PAGE,
                           .huge_pages = LMNGR_HUGE_PREFER};
    lmngr_pool_info info = {.struct_size = sizeof info};
    lmngr_status status = lmngr_create(&params, &pool);
    if (status != LMNGR_OK || (status = lmngr_init(pool)) != LMNGR_OK ||
        (status = lmngr_query(pool, &info)) != LMNGR_OK)
        return status;
    return info.huge_bytes > 0 ? LMNGR_OK
                               : LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "a pool that preferred them got small pages");
}

static lmngr_status try_membarrier(void)
{
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "membarrier: %m");
    return LMNGR_OK;
}

/* Only whether it loads: asking for its providers would open every network on the machine. */
static lmngr_status try_libfabric(void)
{
    if (!LMNGR_WITH_FABRIC)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "this lmngr was built with LMNGR_WITH_FABRIC off");
    return dlopen("libfabric.so.1", RTLD_LAZY) ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOT_FOUND, "%s", dlerror());
}

static lmngr_status try_placement(void)
{
    return try_pool((lmngr_params){.placement = LMNGR_PLACE_CALLER}, NULL, NULL);
}

static const struct feature {
    const char *name;
    lmngr_status (*probe)(void);
    const char *remedy;
} features[] = {
    {"shared_memory", try_shared_memory,
     "The ranks of a node need it to share memory. Allow memfd_create and unix sockets."},
    {"verbs", try_verbs,
     "Without it, nodes use the host MPI's network. Load the device's driver, install ibverbs-providers and bring a "
     "port up; give a container /dev/infiniband."},
    {"libfabric", try_libfabric,
     "Only libfabric contexts and the ofi transport need it. Install libfabric; its fi_info lists the providers."},
    {"io_uring", try_uring,
     "Only io_uring contexts need it. Use Linux 5.13 or later, set kernel.io_uring_disabled=0, and allow io_uring's "
     "calls in a container's seccomp profile."},
    {"userfaultfd", try_monitor,
     "Without it, users' buffers outside a stable hold are registered afresh each time. Use Linux 5.15 or later (6.10 "
     "on aarch64), leave LMNGR_MONITOR on, and "
     "allow userfaultfd in a container's seccomp profile."},
    {"process_vm_readv", try_single_copy,
     "Without it, large messages are copied twice within a node. Set kernel.yama.ptrace_scope=0 or "
     "LMNGR_ALLOW_PTRACE=1; give a container CAP_SYS_PTRACE."},
    {"huge_pages", try_huge_pages, "Pools that prefer huge pages get transparent or small ones instead."},
    {"shared_huge_pages", try_shared_huge_pages,
     "Without them, shared pools that prefer huge pages get small ones. Reserve some, or use Linux 6.1 or later with "
     "transparent huge pages, and leave LMNGR_COLLAPSE on."},
    {"membarrier", try_membarrier,
     "Without it, each alloc from a pool costs two fences more. Use Linux 4.14 or later, and allow membarrier in a "
     "container's seccomp profile."},
    {"collapse", try_collapse,
     "Without it, single copies of large buffers are slower. Use Linux 6.1 or later, with transparent huge pages."},
    {"numa_placement", try_placement, "Only pools that ask for a placement need it."},
};

/* On failure, leaves the cause in `cause`, which the child shares. */
static bool works(const struct feature *feature, char *cause)
{
    cause[0] = '\0';
    pid_t child = fork();
    if (child == 0) {
        alarm(PROBE_SECONDS);
        lmngr_status status = feature->probe();
        snprintf(cause, LMI_ERROR_BYTES, "%s", lmngr_last_error());
        _exit(status != LMNGR_OK);
    }
    int outcome = -1;
    if (child < 0 || waitpid(child, &outcome, 0) < 0)
        snprintf(cause, LMI_ERROR_BYTES, "could not be tried: %s", strerror(errno));
    else if (WIFSIGNALED(outcome))
        snprintf(cause, LMI_ERROR_BYTES, "trying it ended the process: %s", strsignal(WTERMSIG(outcome)));
    return outcome == 0;
}

void report_features(void)
{
    static char unshared[LMI_ERROR_BYTES];
    char *cause = mmap(NULL, LMI_ERROR_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cause = cause == MAP_FAILED ? unshared : cause;
    signal(SIGCHLD, SIG_DFL);
    write_list("features");
    for (size_t i = 0; i < LMI_COUNT(features); i++) {
        fflush(stdout);
        bool good = works(&features[i], cause);
        write_item(features[i].name);
        write_flag("works", good);
        if (!good) {
            write_sentence("cause", cause);
            write_sentence("remedy", features[i].remedy);
        }
        write_close();
    }
    write_close();
}
