/* A rank that is stopped holds up no peer past its timeout, and does no harm when it goes on. */
#include "harness/cases.h"

#include "net/local/local.h"
#include <lmngr/mpool.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { TIMEOUT_MS = 100, LIMIT_S = 60, SLEEPER = 1 };

static struct {
    atomic_int stops, may_resume;
    lmngr_shm_key key;
} * shared;

/* It resumes only once: a later SIGCONT could cancel the stop that LeakSanitizer waits for at exit. */
static void watch_sleeper(const struct job *job, const pid_t *pids)
{
    (void)job;
    siginfo_t stopped = {0};
    if (shared->stops == 0 && pids[SLEEPER] && waitid(P_PID, (id_t)pids[SLEEPER], &stopped, WSTOPPED | WNOHANG) == 0 &&
        stopped.si_pid)
        shared->stops = 1;
    if (shared->stops == 1 && atomic_exchange(&shared->may_resume, 0))
        kill(pids[SLEEPER], SIGCONT);
}

static void run_job(rank_body *body, const void *arg)
{
    shared = job_share(sizeof *shared);
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S, .watch = watch_sleeper, .arg = arg}, body);
    REQUIRE(shared->stops == 1, "rank %d never stopped", SLEEPER);
}

/* ---- In a push ---- */

static bool stops_in_next_push;

ssize_t process_vm_writev(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                          unsigned long riovcnt, unsigned long flags)
{
    if (stops_in_next_push)
        raise(SIGSTOP);
    stops_in_next_push = false;
    return syscall(SYS_process_vm_writev, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

enum ending { BY_TIMEOUT, BY_ABORT, BY_TIMEOUT_IN_SHARED_MEMORY, ENDINGS };

/* The sender stops at the last moment before it writes to the root's buffer. */
static void stop_in_push(struct rank *self)
{
    enum { LEN = 2 << 20 };
    static char in[LEN], own[2 * LEN];
    enum ending ending = *(const enum ending *)self->job->arg;
    self->params.timeout_ms = ending == BY_ABORT ? 0 : 1000 * LIMIT_S;
    struct mix mix;
    mix_open(&mix, self, rank_join(self), 0, true);
    lmcoll_team *team = mix.teams[0].team;
    void *out = own;
    if (ending == BY_TIMEOUT_IN_SHARED_MEMORY)
        MUST(lmngr_mem_alloc(mix.allocator, sizeof own, 0, &out));
    const lmcoll_args args = {sizeof args, LMCOLL_GATHER, 0, memset(in, 1, LEN), out, .count = LEN};
    lmcoll_request *request;
    stops_in_next_push = self->rank == SLEEPER;
    MUST(lmcoll_post(team, &args, &request));
    if (self->rank != SLEEPER) {
        while (shared->stops == 0)
            MUST_FAIL(lmcoll_request_wait_for(request, 1), LMNGR_PENDING, "");
        MUST(ending == BY_ABORT ? lmcoll_team_abort(team, NULL) : lmcoll_team_set_timeout(team, TIMEOUT_MS));
        MUST_FAIL(lmcoll_request_wait(request), ending == BY_ABORT ? LMNGR_ERR_ABORTED : LMNGR_ERR_TIMEOUT, "");
        memset(out, 0, sizeof own);
        shared->may_resume = 1;
    } else {
        MUST_FAIL(lmcoll_request_wait(request), ending == BY_ABORT ? LMNGR_ERR_PEER : LMNGR_ERR_TIMEOUT, "rank 0");
    }
    rank_meet(self);
    REQUIRE(!memchr(out, 1, sizeof own), "the sender wrote to the buffer after the call had failed");
    MUST(lmcoll_request_free(request));
    if (out != own)
        MUST(lmngr_mem_free(mix.allocator, out));
    mix_close(&mix);
}

static void a_stopped_senders_push_is_withdrawn(void)
{
    set_option("LMNGR_SHM_COPY", "single");
    for (enum ending ending = 0; ending < ENDINGS; ending++)
        run_job(stop_in_push, &ending);
}

/* ---- With a message unread ---- */

static void spoil_blocks(lmngr_pool *pool)
{
    lmngr_pool_info info = {.struct_size = sizeof info};
    MUST(lmngr_query(pool, &info));
    lmngr_block **blocks = allocate(info.list_size, sizeof(void *));
    for (size_t i = 0; i < info.list_size; i++) {
        MUST(lmngr_alloc(pool, &blocks[i]));
        memset(lmngr_block_addr(blocks[i]), 0xee, info.block_size);
    }
    lmngr_free_bulk(blocks, info.list_size);
    free(blocks);
}

/* The last broadcast lies in the root's blocks, which its program takes back once the team is gone. */
static void stop_before_reading(struct rank *self)
{
    static char data[50000];
    MUST(lmngr_create(NULL, &self->params.pool));
    lmcoll_team *team = rank_join(self);
    /* The root stages in its blocks once the reader has mapped them. */
    for (int i = 0; i < 3; i++) {
        MUST(lmcoll_bcast(team, data, sizeof data, 0));
        MUST(lmcoll_barrier(team));
    }
    if (self->rank == SLEEPER) {
        raise(SIGSTOP);
        MUST_FAIL(lmcoll_bcast(team, data, sizeof data, 0), LMNGR_ERR_TIMEOUT, "rank 0 gave up");
    } else {
        await_count(&shared->stops, 1);
        MUST(lmcoll_bcast(team, data, sizeof data, 0));
        MUST(lmcoll_team_set_timeout(team, TIMEOUT_MS));
    }
    MUST(lmcoll_team_destroy(team));
    spoil_blocks(self->params.pool);
    if (self->rank != SLEEPER)
        shared->may_resume = 1;
    MUST(lmngr_destroy(self->params.pool));
}

static void destroying_the_last_team_obeys_its_timeout(void)
{
    set_option("LMNGR_SHM_COPY", "staged");
    run_job(stop_before_reading, NULL);
}

/* ---- When it is asked for a mapping ---- */

struct asking {
    struct net_local_cache cache;
    struct net_local_peer peer;
    struct net_local_mapping *mapping;
    char *mapped;
    atomic_bool is_done;
};

static void *ask(void *arg)
{
    struct asking *asking = arg;
    const struct net_local_buffer buffer = {.region_id = shared->key.id, .region_len = shared->key.len};
    asking->peer.unanswered_ns = 0;
    asking->mapped = net_local_map(&asking->cache, &asking->peer, &buffer, 1, TIMEOUT_MS, &asking->mapping);
    asking->is_done = true;
    return NULL;
}

/* Whether this thread got the cache's lock while another was waiting for the peer. */
static bool gets_lock_meanwhile(struct asking *asking)
{
    uint64_t before = asking->cache.lookups;
    bool has_got = false;
    pthread_t thread;
    asking->is_done = false;
    REQUIRE(pthread_create(&thread, NULL, ask, asking) == 0, "cannot start a thread");
    for (; !asking->is_done; usleep(1000)) {
        pthread_mutex_lock(&asking->cache.lock);
        has_got |= asking->cache.lookups > before && asking->peer.unanswered_ns == 0;
        pthread_mutex_unlock(&asking->cache.lock);
    }
    pthread_join(thread, NULL);
    REQUIRE(!asking->mapped && asking->peer.unanswered_ns != 0, "a stopped owner answered");
    return has_got;
}

static void stop_before_answering(struct rank *self)
{
    struct mix mix;
    char *data;
    mix_open(&mix, self, rank_join(self), 0, true);
    MUST(lmngr_mem_alloc(mix.allocator, MIB, 0, (void **)&data));
    if (self->rank == SLEEPER) {
        MUST(lmngr_shm_find(data, 1, &shared->key, &(size_t){0}));
        raise(SIGSTOP);
    } else {
        await_count(&shared->stops, 1);
        struct asking asking = {.peer.address.key = shared->key};
        net_local_cache_open(&asking.cache);
        while (!gets_lock_meanwhile(&asking))
            continue;
        shared->may_resume = 1;
        while (!asking.mapped)
            ask(&asking);
        net_local_unmap(&asking.cache, asking.mapping);
        net_local_cache_close(&asking.cache);
    }
    rank_meet(self);
    MUST(lmngr_mem_free(mix.allocator, data));
    mix_close(&mix);
}

static void asking_a_stopped_owner_for_a_mapping_holds_no_lock(void)
{
    run_job(stop_before_answering, NULL);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_stopped_senders_push_is_withdrawn),
                                             CASE(destroying_the_last_team_obeys_its_timeout),
                                             CASE(asking_a_stopped_owner_for_a_mapping_holds_no_lock)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
