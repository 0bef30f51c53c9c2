/* Stealing from the caches of threads that have stopped fencing, and waiting beside a slow context. */
#include "tests/pool/support.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <semaphore.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

TestSuite(tcaches, .timeout = 200);

/* A tcache turns quick after at most two spells of 16,384 claims in which nobody stole from it. */
enum { CALM_CLAIMS = 33000, ROBBERIES = 40, HELD = 3, WORKERS = 2 };

static lmngr_pool *pool;
static struct mock mock;
static atomic_size_t claims[WORKERS];
static atomic_bool finished;

static void mark(lmngr_block *block, size_t from, size_t to)
{
    size_t *owner = lmngr_block_addr(block);
    CHECK(*owner == from);
    *owner = to;
}

static void work(size_t me)
{
    while (!finished) {
        lmngr_block *blocks[HELD];
        for (size_t i = 0; i < HELD; i++)
            mark(blocks[i] = take(pool), 0, 1 + me);
        const lmngr_region *region = lmngr_block_handle(blocks[0], mock.nc);
        for (size_t i = HELD; i-- > 0;) {
            CHECK(!region || region->len > 0);
            mark(blocks[i], 1 + me, 0);
            OK(lmngr_free(blocks[i]));
        }
        atomic_fetch_add_explicit(&claims[me], HELD, memory_order_relaxed);
    }
}

static void rob_and_remove(void)
{
    for (size_t round = 0; round < ROBBERIES; round++) {
        OK(lmngr_append_nc(pool, mock.nc));
        for (size_t i = 0; i < WORKERS; i++)
            for (size_t before = claims[i]; claims[i] < before + CALM_CLAIMS;)
                usleep(200);
        if (round % 2)
            OK(lmngr_remove_nc(pool, mock.nc));
        /* There are just enough for everyone, so this must always find them. */
        lmngr_block *loot[WORKERS * HELD];
        for (size_t tries = 0; tries < 50; tries++) {
            CHECK(query(pool).lent <= WORKERS * HELD);
            OK(lmngr_alloc_bulk(pool, loot, LMI_COUNT(loot)));
            for (size_t i = 0; i < LMI_COUNT(loot); i++)
                mark(loot[i], 0, 0);
            OK(lmngr_free_bulk(loot, LMI_COUNT(loot)));
        }
    }
    finished = true;
}

static void play_part(void *unused, size_t me)
{
    (void)unused;
    if (me == WORKERS)
        rob_and_remove();
    else
        work(me);
}

Test(tcaches, no_block_is_lent_twice_or_lost_when_busy_threads_are_stolen_from)
{
    pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = 2 * WORKERS * HELD);
    mock_start(&mock, 0, 0);
    run_threads(WORKERS + 1, play_part, NULL);
    OK(lmngr_destroy(pool));
    mock_end(&mock);
}

static void deny_membarrier(void)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LMI_COUNT(rules), rules}) == 0);
}

static void turn_quick(void *unused, size_t me)
{
    (void)unused, (void)me;
    for (size_t i = 0; i < CALM_CLAIMS; i++)
        OK(lmngr_free(take(pool)));
}

Test(tcaches, a_quick_one_is_stolen_from_even_after_the_program_has_denied_membarrier)
{
    pool = MAKE_POOL(.list_size = 1);
    run_threads(1, turn_quick, NULL);
    deny_membarrier();
    OK(lmngr_free(take(pool)));
    OK(lmngr_destroy(pool));
}

static void expect_no_block(void *unused)
{
    (void)unused;
    lmngr_block *block;
    GIVES(LMNGR_ERR_STATE, lmngr_alloc(pool, &block));
}

Test(tcaches, a_forked_child_gets_nothing_from_a_quick_one)
{
    pool = make_pool(NULL);
    turn_quick(NULL, 0);
    finish_child(start_child(expect_no_block, NULL));
    OK(lmngr_destroy(pool));
}

/* ---- A registration that ends only when the waiter has returned, so a wait for it would hang. ---- */

static sem_t registering, may_finish;

static void stall(struct mock *unused)
{
    (void)unused;
    sem_post(&registering);
    sem_wait(&may_finish);
}

static void wait_beside_registration(void *unused, size_t me)
{
    (void)unused;
    lmngr_block *first, *block;
    if (me == 0) {
        OK(lmngr_init(pool));
        sem_wait(&may_finish);
        OK(lmngr_free(take(pool)));
        return;
    }
    sem_wait(&registering);
    FAILS(LMNGR_ERR_TIMEOUT, lmngr_alloc_wait(pool, 10, &block), "another thread");
    sem_post(&may_finish);
    OK(lmngr_alloc_wait(pool, LMNGR_WAIT_FOREVER, &first));

    sem_post(&may_finish);
    sem_wait(&registering);
    FAILS(LMNGR_ERR_TIMEOUT, lmngr_alloc_wait(pool, 10, &block), "another thread");
    OK(lmngr_free(first));
    OK(lmngr_alloc_wait(pool, 10, &block));
    sem_post(&may_finish);
    OK(lmngr_free(block));
}

Test(tcaches, a_timeout_holds_while_another_thread_initialises_or_grows_the_pool)
{
    pool = MAKE_POOL(.list_size = 1, .max_list_size = 2);
    mock_start(&mock, 0, 0);
    mock.during_reg = stall;
    sem_init(&registering, 0, 0);
    sem_init(&may_finish, 0, 0);
    OK(lmngr_append_nc(pool, mock.nc));
    run_threads(2, wait_beside_registration, NULL);
    OK(lmngr_destroy(pool));
    mock_end(&mock);
}
