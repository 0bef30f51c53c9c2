#include "lmngr/pool/tcache.h"

#include <linux/membarrier.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* So many claims save more than one membarrier() costs. */
enum { CLAIMS_TO_TURN_QUICK = 16384, DRAIN_STORES_NS = 10000000 };

/* ---- Fencing other threads ---- */

static atomic_bool can_fence_others;

/* In a process that has several threads this takes 10 to 20 ms, so only one of them waits for it. */
static void ask_to_fence_others(void)
{
    static atomic_flag asked = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&asked))
        can_fence_others = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

extern __attribute__((weak, visibility("default"))) char __libc_single_threaded; /* from glibc 2.32 */

/* With one thread it is instant. Otherwise it is left until a tcache has earned it. */
__attribute__((constructor)) static void ask_while_it_is_cheap(void)
{
    if (&__libc_single_threaded && __libc_single_threaded)
        ask_to_fence_others();
}

static void fence_others(void)
{
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0)
        return;
    /* A seccomp filter has come since. No processor keeps a store to itself for this long. */
    can_fence_others = false;
    struct timespec left = {.tv_nsec = DRAIN_STORES_NS};
    while (nanosleep(&left, &left) != 0)
        ;
}

static bool is_quick(const struct lmi_tcache *tcache)
{
    return tcache->quick_floor != LMI_BARRED;
}

/* A tcache that is no longer quick counts too, since its thread may have been stopped halfway through a claim. */
void lmi_tcaches_fence(lmngr_pool *pool)
{
    const struct lmi_tcache *mine = lmi_my_tcache(pool), *tcache = pool->tcaches;
    while (tcache && (tcache == mine || !tcache->was_quick))
        tcache = tcache->next;
    if (tcache)
        fence_others();
}

/* ---- The tcache's own thread ---- */

static void try_to_turn_quick(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    if (pool->careful)
        return;
    ask_to_fence_others();
    pthread_mutex_lock(&pool->lock);
    if (!tcache->stolen_from && can_fence_others) {
        tcache->quick_floor = tcache->floor;
        tcache->was_quick = true;
    }
    tcache->stolen_from = false;
    pthread_mutex_unlock(&pool->lock);
}

lmngr_block *lmi_tcache_claim(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    lmngr_block *block;
    if (lmi_tcache_claim_quickly(pool, tcache, &block))
        return block;
    int top = LMI_PEEK(tcache->count) - 1;
    if (top < LMI_PEEK(tcache->floor))
        return NULL;
    tcache->count = top; /* pairs with steal() */
    if (top < tcache->floor) {
        lmi_tcache_set_count(tcache, top + 1);
        return NULL;
    }
    block = LMI_PEEK(tcache->blocks[top]);
    /* Either lmngr_remove_nc() sees the loan, or the borrower's lookups see the removal. */
    block->state = pool->epoch;
    int claims = (LMI_PEEK(tcache->fenced_claims) + 1) % CLAIMS_TO_TURN_QUICK;
    LMI_POKE(tcache->fenced_claims, claims);
    if (claims == 0)
        try_to_turn_quick(pool, tcache);
    return block;
}

static void set_room(const lmngr_pool *pool, struct lmi_tcache *tcache, int room)
{
    tcache->room = room;
    tcache->quick_room = pool->poison ? 0 : room;
}

struct lmi_tcache *lmi_tcache_of_thread(lmngr_pool *pool)
{
    struct lmi_tcache *tcache = lmi_my_tcache(pool);
    for (size_t probe = 0; !tcache && probe < LMI_TCACHE_PROBES; probe++) {
        struct lmi_tcache_slot *slot = lmi_nth_tcache_slot(pool, probe);
        if (slot->thread != 0)
            continue;
        if (!(tcache = aligned_alloc(_Alignof(struct lmi_tcache), sizeof *tcache)))
            break;
        memset(tcache, 0, offsetof(struct lmi_tcache, blocks));
        set_room(pool, tcache, LMI_FIRST_ROOM);
        tcache->quick_floor = LMI_BARRED;
        tcache->next = pool->tcaches;
        pool->tcaches = slot->tcache = tcache;
        slot->thread = lmi_this_thread();
    }
    return tcache;
}

static void list_blocks(lmngr_pool *pool, struct lmi_tcache *tcache, int from, int to)
{
    for (int i = from; i < to; i++)
        lmi_list_put(pool, LMI_PEEK(tcache->blocks[i]));
}

/* Lists all but the `keep` newest blocks, and moves those to the bottom. */
static void flush(lmngr_pool *pool, struct lmi_tcache *tcache, int keep)
{
    int floor = tcache->floor, count = tcache->count, kept = count - floor < keep ? count - floor : keep;
    list_blocks(pool, tcache, floor, count - kept);
    for (int i = 0; i < kept; i++)
        LMI_POKE(tcache->blocks[i], LMI_PEEK(tcache->blocks[count - kept + i]));
    LMI_POKE(tcache->count, kept);
    LMI_POKE(tcache->floor, 0);
    if (is_quick(tcache))
        LMI_POKE(tcache->quick_floor, 0);
}

void lmi_tcache_empty(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    flush(pool, tcache, 0);
}

void lmi_tcache_refill(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    tcache->ran_dry = true;
    if (pool->quick_epoch == LMI_NO_EPOCH)
        return;
    /* Leaves most of a small pool to the other threads. */
    int wanted = (int)lmi_min(LMI_FIRST_ROOM / 2, (pool->blocks - pool->out) / 4), count = tcache->count;
    while (count < wanted && pool->head)
        LMI_POKE(tcache->blocks[count++], lmi_list_take(pool, LMI_CACHED));
    LMI_POKE(tcache->count, count);
}

/* A thread that both runs dry and overflows holds more at once than there is room for. One that only frees does not. */
void lmi_tcache_make_room(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    if (tcache->count < tcache->room)
        return;
    if (tcache->ran_dry && tcache->floor == 0 && tcache->room < LMI_MOST_ROOM)
        set_room(pool, tcache, 2 * tcache->room);
    else
        flush(pool, tcache, tcache->room / 2);
    tcache->ran_dry = false;
}

/* ---- Stealing ---- */

static bool has_blocks(const struct lmi_tcache *tcache)
{
    return tcache->count > tcache->floor;
}

static void steal(lmngr_pool *pool, struct lmi_tcache *tcache)
{
    int floor = tcache->floor;
    tcache->floor = LMI_BARRED; /* pairs with lmi_tcache_claim() */
    int count = tcache->count;  /* pairs with lmi_tcache_set_count() */
    list_blocks(pool, tcache, floor, count);
    atomic_store_explicit(&tcache->floor, count > floor ? count : floor, memory_order_release);
    tcache->stolen_from = true;
}

void lmi_tcaches_bar(lmngr_pool *pool)
{
    for (struct lmi_tcache *tcache = pool->tcaches; tcache; tcache = tcache->next)
        tcache->quick_floor = LMI_BARRED;
}

void lmi_tcaches_drain(lmngr_pool *pool)
{
    if (pool->out == 0)
        return;
    /* Otherwise blocks could move from tcaches not yet searched to ones already searched. */
    pool->quick_epoch = LMI_NO_EPOCH;
    struct lmi_tcache *mine = lmi_my_tcache(pool);
    if (mine)
        lmi_tcache_empty(pool, mine);
    bool any_quick = false;
    for (struct lmi_tcache *tcache = pool->tcaches; tcache; tcache = tcache->next) {
        if (is_quick(tcache) && has_blocks(tcache)) {
            tcache->quick_floor = LMI_BARRED;
            any_quick = true;
        }
    }
    if (any_quick)
        fence_others();
    for (struct lmi_tcache *tcache = pool->tcaches; tcache; tcache = tcache->next)
        if (!is_quick(tcache) && has_blocks(tcache))
            steal(pool, tcache);
    lmi_list_update_quick_epoch(pool);
}
