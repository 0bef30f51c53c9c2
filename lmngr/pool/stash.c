#include "lmngr/pool/stash.h"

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

/* With one thread it is instant. Otherwise it is left until a stash has earned it. */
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

static bool is_quick(const struct lmi_stash *stash)
{
    return stash->quick_floor != LMI_BARRED;
}

/* A stash that is no longer quick counts too, since its thread may have been stopped halfway through a claim. */
void lmi_stashes_fence(lmngr_pool *pool)
{
    const struct lmi_stash *mine = lmi_my_stash(pool), *stash = pool->stashes;
    while (stash && (stash == mine || !stash->was_quick))
        stash = stash->next;
    if (stash)
        fence_others();
}

/* ---- The stash's own thread ---- */

static void try_to_turn_quick(lmngr_pool *pool, struct lmi_stash *stash)
{
    if (pool->careful)
        return;
    ask_to_fence_others();
    pthread_mutex_lock(&pool->lock);
    if (!stash->robbed && can_fence_others) {
        stash->quick_floor = stash->floor;
        stash->was_quick = true;
    }
    stash->robbed = false;
    pthread_mutex_unlock(&pool->lock);
}

lmngr_block *lmi_stash_claim(lmngr_pool *pool, struct lmi_stash *stash)
{
    lmngr_block *block;
    if (lmi_stash_claim_quickly(pool, stash, &block))
        return block;
    int top = LMI_PEEK(stash->count) - 1;
    if (top < LMI_PEEK(stash->floor))
        return NULL;
    stash->count = top; /* pairs with rob() */
    if (top < stash->floor) {
        lmi_stash_set_count(stash, top + 1);
        return NULL;
    }
    block = LMI_PEEK(stash->blocks[top]);
    /* Either lmngr_remove_nc() sees the loan, or the borrower's lookups see the removal. */
    block->state = pool->epoch;
    int claims = (LMI_PEEK(stash->fenced_claims) + 1) % CLAIMS_TO_TURN_QUICK;
    LMI_POKE(stash->fenced_claims, claims);
    if (claims == 0)
        try_to_turn_quick(pool, stash);
    return block;
}

static void set_room(const lmngr_pool *pool, struct lmi_stash *stash, int room)
{
    stash->room = room;
    stash->quick_room = pool->poison ? 0 : room;
}

struct lmi_stash *lmi_stash_seat(lmngr_pool *pool)
{
    struct lmi_stash *stash = lmi_my_stash(pool);
    for (size_t probe = 0; !stash && probe < LMI_SEAT_PROBES; probe++) {
        struct lmi_seat *seat = lmi_nth_seat(pool, probe);
        if (seat->thread != 0)
            continue;
        if (!(stash = aligned_alloc(_Alignof(struct lmi_stash), sizeof *stash)))
            break;
        memset(stash, 0, offsetof(struct lmi_stash, blocks));
        set_room(pool, stash, LMI_FIRST_ROOM);
        stash->quick_floor = LMI_BARRED;
        stash->next = pool->stashes;
        pool->stashes = seat->stash = stash;
        seat->thread = lmi_this_thread();
    }
    return stash;
}

static void list_blocks(lmngr_pool *pool, struct lmi_stash *stash, int from, int to)
{
    for (int i = from; i < to; i++)
        lmi_list_put(pool, LMI_PEEK(stash->blocks[i]));
}

/* Lists all but the `keep` newest blocks, and moves those to the bottom. */
static void flush(lmngr_pool *pool, struct lmi_stash *stash, int keep)
{
    int floor = stash->floor, count = stash->count, kept = count - floor < keep ? count - floor : keep;
    list_blocks(pool, stash, floor, count - kept);
    for (int i = 0; i < kept; i++)
        LMI_POKE(stash->blocks[i], LMI_PEEK(stash->blocks[count - kept + i]));
    LMI_POKE(stash->count, kept);
    LMI_POKE(stash->floor, 0);
    if (is_quick(stash))
        LMI_POKE(stash->quick_floor, 0);
}

void lmi_stash_empty(lmngr_pool *pool, struct lmi_stash *stash)
{
    flush(pool, stash, 0);
}

void lmi_stash_refill(lmngr_pool *pool, struct lmi_stash *stash)
{
    stash->ran_dry = true;
    if (pool->quick_epoch == LMI_NO_EPOCH)
        return;
    /* Leaves most of a small pool to the other threads. */
    int wanted = (int)lmi_min(LMI_FIRST_ROOM / 2, (pool->blocks - pool->out) / 4), count = stash->count;
    while (count < wanted && pool->head)
        LMI_POKE(stash->blocks[count++], lmi_list_take(pool, LMI_STASHED));
    LMI_POKE(stash->count, count);
}

/* A thread that both runs dry and overflows holds more at once than there is room for. One that only frees does not. */
void lmi_stash_make_room(lmngr_pool *pool, struct lmi_stash *stash)
{
    if (stash->count < stash->room)
        return;
    if (stash->ran_dry && stash->floor == 0 && stash->room < LMI_MOST_ROOM)
        set_room(pool, stash, 2 * stash->room);
    else
        flush(pool, stash, stash->room / 2);
    stash->ran_dry = false;
}

/* ---- Robbing ---- */

static bool has_blocks(const struct lmi_stash *stash)
{
    return stash->count > stash->floor;
}

static void rob(lmngr_pool *pool, struct lmi_stash *stash)
{
    int floor = stash->floor;
    stash->floor = LMI_BARRED; /* pairs with lmi_stash_claim() */
    int count = stash->count;  /* pairs with lmi_stash_set_count() */
    list_blocks(pool, stash, floor, count);
    atomic_store_explicit(&stash->floor, count > floor ? count : floor, memory_order_release);
    stash->robbed = true;
}

void lmi_stashes_bar(lmngr_pool *pool)
{
    for (struct lmi_stash *stash = pool->stashes; stash; stash = stash->next)
        stash->quick_floor = LMI_BARRED;
}

void lmi_stashes_drain(lmngr_pool *pool)
{
    if (pool->out == 0)
        return;
    /* Otherwise blocks could move from stashes not yet searched to ones already searched. */
    pool->quick_epoch = LMI_NO_EPOCH;
    struct lmi_stash *mine = lmi_my_stash(pool);
    if (mine)
        lmi_stash_empty(pool, mine);
    bool any_quick = false;
    for (struct lmi_stash *stash = pool->stashes; stash; stash = stash->next) {
        if (is_quick(stash) && has_blocks(stash)) {
            stash->quick_floor = LMI_BARRED;
            any_quick = true;
        }
    }
    if (any_quick)
        fence_others();
    for (struct lmi_stash *stash = pool->stashes; stash; stash = stash->next)
        if (!is_quick(stash) && has_blocks(stash))
            rob(pool, stash);
    lmi_list_update_quick_epoch(pool);
}
