#include "tests/pool/support.h"

#include "tests/pool/shared.h"
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static _Thread_local bool off_test_thread;

void fail_test(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: not so: %s\n  last error: %s\n", file, line, what, lmngr_last_error());
    if (!off_test_thread)
        cr_assert_fail("%s:%d: %s", file, line, what);
    abort();
}

static int mock_reg(void *arg, const lmngr_region *region, void **handle)
{
    struct mock *mock = arg;
    int inside = ++mock->inside;
    if (inside > mock->most_inside)
        mock->most_inside = inside;
    if (mock->during_reg)
        mock->during_reg(mock);
    mock->inside--;
    if (++mock->calls == mock->refuse_call)
        return EIO;
    if (!(*handle = malloc(sizeof *region)))
        return ENOMEM;
    memcpy(*handle, region, sizeof *region);
    mock->live++;
    return 0;
}

static int mock_dereg(void *arg, void *handle)
{
    struct mock *mock = arg;
    memset(handle, 0, sizeof(lmngr_region));
    free(handle);
    mock->live--;
    return mock->refuse_dereg ? EBUSY : 0;
}

void mock_start(struct mock *mock, size_t max_reg_bytes, size_t flags)
{
    *mock = (struct mock){0};
    lmngr_nc_ops ops = {.struct_size = sizeof ops,
                        .name = "mock",
                        .reg = mock_reg,
                        .dereg = mock_dereg,
                        .max_reg_bytes = max_reg_bytes,
                        .flags = flags & PINS ? flags - PINS : flags | LMNGR_NC_NO_PIN};
    OK(lmngr_nc_create(&ops, mock, &mock->nc));
}

void mock_end(struct mock *mock)
{
    OK(lmngr_nc_destroy(mock->nc));
    CHECK(mock->live == 0);
}

void mock_refuse_next(struct mock *mock)
{
    mock->refuse_call = mock->calls + 1;
}

bool mock_covers(const struct mock *mock, const lmngr_block *block)
{
    const lmngr_region *region = lmngr_block_handle(block, mock->nc);
    const char *addr = lmngr_block_addr(block);
    return region && addr >= (char *)region->addr &&
           addr + lmngr_block_size(block) <= (char *)region->addr + region->len;
}

lmngr_pool *make_pool(const lmngr_params *params)
{
    lmngr_pool *pool;
    OK(lmngr_create(params, &pool));
    return pool;
}

lmngr_pool_info query(lmngr_pool *pool)
{
    lmngr_pool_info info = {.struct_size = sizeof info};
    OK(lmngr_query(pool, &info));
    return info;
}

lmngr_block *take(lmngr_pool *pool)
{
    lmngr_block *block;
    OK(lmngr_alloc(pool, &block));
    return block;
}

size_t resident_pages(void *addr, size_t len)
{
    size_t pages = len / (size_t)getpagesize(), resident = 0;
    unsigned char *states = calloc(pages, 1);
    CHECK(states && mincore(addr, len, states) == 0);
    for (size_t i = 0; i < pages; i++)
        resident += states[i] & 1U;
    free(states);
    return resident;
}

size_t count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    CHECK(listing);
    size_t count = 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

void bind_to_lock_limit(size_t bytes)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    limit = (struct rlimit){bytes, lmi_max(bytes, limit.rlim_max)};
    if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        cr_skip_test("the hard lock limit is below %zu bytes", bytes);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    CHECK(syscall(SYS_capget, &header, sets) == 0);
    sets[0].effective &= ~(uint32_t)CAP_TO_MASK(CAP_IPC_LOCK);
    CHECK(syscall(SYS_capset, &header, sets) == 0);
}

pid_t start_child(void (*run)(void *), void *arg)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        off_test_thread = true;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run(arg);
        _exit(0);
    }
    return child;
}

void finish_child(pid_t child)
{
    int outcome;
    CHECK(waitpid(child, &outcome, 0) == child);
    CHECK(outcome == 0);
}

struct job {
    void (*run)(void *arg, size_t index);
    void *arg;
    size_t index;
    pthread_t thread;
};

static void *run_job(void *arg)
{
    struct job *job = arg;
    off_test_thread = true;
    job->run(job->arg, job->index);
    return NULL;
}

void run_threads(size_t count, void (*run)(void *arg, size_t index), void *arg)
{
    struct job *jobs = calloc(count, sizeof *jobs);
    CHECK(jobs);
    for (size_t i = 0; i < count; i++) {
        jobs[i] = (struct job){.run = run, .arg = arg, .index = i};
        CHECK(pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i]) == 0);
    }
    for (size_t i = 0; i < count; i++)
        pthread_join(jobs[i].thread, NULL);
    free(jobs);
}

size_t draw(uint64_t *seed, size_t bound)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(*seed >> 33) % bound;
}

int connect_by_hand(const lmngr_shm_key *key, uint64_t id)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int len = snprintf(address.sun_path + 1, 100, "lmngr2-%" PRIx64, key->owner[0]);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(connection, (struct sockaddr *)&address,
                  (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)len)) == 0);
    if (id != 0)
        send(connection, &id, sizeof id, MSG_NOSIGNAL);
    return connection;
}
