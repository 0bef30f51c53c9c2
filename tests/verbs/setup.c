/* Opening and joining, when they work and when they cannot. */
#include "tests/verbs/job.h"
#include <dirent.h>
#include <errno.h>

static atomic_int calls_before_fault = -1;

static bool fault(void)
{
    if (calls_before_fault < 0 || calls_before_fault-- != 0)
        return false;
    errno = ENOMEM;
    return true;
}

/* The linker sends the transport's calls here; CMakeLists.txt finds the names in this file. */
#define FAULTY(type, name, failure, parameters, arguments)                                                             \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters                                                                                      \
    {                                                                                                                  \
        return fault() ? (failure) : __real_##name arguments;                                                          \
    }

/* clang-format off */
FAULTY(void *, malloc, NULL, (size_t a), (a))
FAULTY(void *, calloc, NULL, (size_t a, size_t b), (a, b))
FAULTY(int, eventfd, -1, (unsigned a, int b), (a, b))
FAULTY(int, pthread_create, EAGAIN, (void *a, void *b, void *(*c)(void *), void *d), (a, b, c, d))
FAULTY(void *, ibv_open_device, NULL, (void *a), (a))
FAULTY(int, ibv_query_device, EIO, (void *a, void *b), (a, b))
FAULTY(void *, ibv_alloc_pd, NULL, (void *a), (a))
FAULTY(void *, ibv_create_comp_channel, NULL, (void *a), (a))
FAULTY(void *, ibv_create_cq, NULL, (void *a, int b, void *c, void *d, int e), (a, b, c, d, e))
FAULTY(void *, ibv_create_srq, NULL, (void *a, void *b), (a, b))
FAULTY(void *, ibv_create_qp, NULL, (void *a, void *b), (a, b))
FAULTY(void *, ibv_create_ah, NULL, (void *a, void *b), (a, b))
FAULTY(int, ibv_modify_qp, EINVAL, (void *a, void *b, int c), (a, b, c))
FAULTY(int, lmngr_nc_from_pd, LMNGR_ERR_NOMEM, (void *a, void *b), (a, b))
FAULTY(int, lmngr_append_nc, LMNGR_ERR_REGISTER, (void *a, void *b), (a, b))
/* clang-format on */

static size_t entries_in(const char *path)
{
    size_t count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Rank 1 is there only to be connected to. */
static void stand_by(void)
{
    barrier();
    if (!job->flag)
        return;
    CHECK(try_open() == LMNGR_OK);
    memcpy(inside()->addresses, job->addresses, 2 * sizeof *job->addresses);
    CHECK(bcol_verbs_watch_start(inside()) == LMNGR_OK);
    barrier();
    barrier();
    finish();
}

static lmngr_status set_up_and_close(void)
{
    lmngr_status status = try_open();
    job->flag = status == LMNGR_OK;
    barrier();
    if (status != LMNGR_OK) {
        CHECK(status != LMNGR_ERR_ARG); /* which would forbid falling back */
        CHECK(lmngr_destroy(pool) == LMNGR_OK && status_kib("VmPin") == 0);
        pool = NULL;
        return status;
    }
    barrier();
    status = bcol_verbs.join(endpoint, job->addresses);
    finish();
    barrier();
    return status;
}

/* Rank 0 fails at each call in turn. The count of heap bytes is exact only without the allocator's caches, which
 * guest.sh turns off. */
static void every_step_fails_cleanly(void)
{
    size_t descriptors = 0, heap = 0, slack = getenv("GLIBC_TUNABLES") ? 64 : 100000;
    int failures = 0;
    setenv("LMNGR_VERBS_DEVICES", "rxe0,rxe1", 1);
    for (int step = -1; !job->moment; step++) {
        calls_before_fault = rank == 0 ? step : -1;
        if (rank == 0)
            failures += set_up_and_close() != LMNGR_OK;
        else
            stand_by();
        descriptors = descriptors ? descriptors : entries_in("/proc/self/fd");
        CHECK(entries_in("/proc/self/fd") == descriptors);
        heap = heap ? heap : heap_bytes();
        CHECK(rank == 1 || heap_bytes() <= heap + slack);
        barrier();
        if (calls_before_fault >= 0)
            job->moment = lmi_now_ns();
        barrier();
    }
    CHECK(rank == 1 || failures > 35);
}

static void the_choice_is_reported_and_overridden(void)
{
    char cut[20];
    CHECK(try_open() == LMNGR_OK);
    CHECK(strstr(description(), "rail rxe0:1, RoCE v2, GID 1 (::ffff:192.0.2.1), MTU 1024\n"));
    CHECK(strstr(description(), "rail rxe1:1, RoCE v2, GID 1 (::ffff:192.0.2.2), MTU 1024\n"));
    bcol_verbs.describe(endpoint, cut, sizeof cut);
    CHECK(strlen(cut) < sizeof cut && strncmp(cut, "verbs: rail", 11) == 0);
    finish();
    setenv("LMNGR_VERBS_DEVICES", "rxe1:1", 1);
    setenv("LMNGR_VERBS_GID_INDEX", "0", 1);
    CHECK(try_open() == LMNGR_OK);
    CHECK(strstr(description(), "rail rxe1:1, RoCE v2, GID 0 (fe80::") && !strstr(description(), "rxe0"));
    finish();
    setenv("LMNGR_VERBS_GID_INDEX", "7", 1);
    CHECK(try_open() == LMNGR_ERR_ARG);
    CHECK_ERROR("rxe1:1 has no GID 7");
}

static void a_low_lock_limit_costs_rails_and_then_verbs(void)
{
    limit_locked_memory(4 << 20);
    CHECK(try_open() == LMNGR_OK && strstr(description(), "only 1 of 2 rails"));
    finish();
    for (size_t limit = 1 << 20;; limit /= 1024) {
        limit_locked_memory(limit);
        CHECK(try_open() == LMNGR_ERR_LIMIT && status_kib("VmPin") == 0);
        CHECK_ERROR("ulimit -l");
        if (limit == 0)
            break;
    }
}

static void a_pool_may_be_too_small(void)
{
    setenv("LMNGR_LIST_SIZE", "2", 1);
    CHECK(try_open() == LMNGR_ERR_LIMIT);
    CHECK_ERROR("raise LMNGR_LIST_SIZE");
}

static bool lose_everything(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    (void)qp;
    (void)request;
    return false;
}

static void joining_finds_a_silent_peer(void)
{
    CHECK(try_open() == LMNGR_OK);
    if (rank == 1)
        spy_on_posts(lose_everything);
    CHECK(try_join() < 0);
    CHECK_ERROR("LMNGR_VERBS_GID_INDEX");
    finish();
}

/* The second rail of rank 1 has only a link-local address, which rank 0's IPv4 address cannot talk to. */
static void joining_finds_a_dead_rail(void)
{
    setenv("LMNGR_VERBS_GID_INDEX", rank ? "1,0" : "1", 1);
    CHECK(try_open() == LMNGR_OK);
    CHECK(try_join() < 0);
    CHECK_ERROR("LMNGR_VERBS_GID_INDEX");
    finish();
}

static void another_layout_is_refused(void)
{
    CHECK(try_open() == LMNGR_OK);
    job->addresses[rank].layout += (uint16_t)rank;
    CHECK(try_join() == LMNGR_ERR_MISMATCH);
    CHECK_ERROR("rank 1 speaks another verbs protocol");
    finish();
}

const struct job_case setup_cases[] = {
    {"the choice is reported and overridden", 1, the_choice_is_reported_and_overridden},
    {"a low lock limit costs rails and then verbs", 1, a_low_lock_limit_costs_rails_and_then_verbs},
    {"a pool may be too small", 1, a_pool_may_be_too_small},
    {"joining finds a silent peer", 2, joining_finds_a_silent_peer},
    {"joining finds a dead rail", 2, joining_finds_a_dead_rail},
    {"another layout is refused", 2, another_layout_is_refused},
    {"every step fails cleanly", 2, every_step_fails_cleanly},
    {0}};
