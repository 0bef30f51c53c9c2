#include "lmngr/rcache/releases.h"

#include "lmngr/core/fork.h"
#include <pthread.h>
#include <sched.h>
#include <string.h>

enum { CAPACITY = 8192, YIELDS = 64, NAP_NS = 20000 };

_Alignas(LMI_CACHE_LINE) _Atomic uint64_t lmi_release_clock;

static struct {
    pthread_mutex_t lock; /* held by a writer; guards count and the alarms */
    uint64_t count;
    struct lmi_ranges alarms;
} journal = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct {
    _Atomic uintptr_t start, end;
} ring[CAPACITY];

/* The lock is not taken before a fork: fork() waits for malloc's locks, whose holder may be waiting for the monitor. */
static void start_afresh_in_child(void)
{
    pthread_mutex_init(&journal.lock, NULL);
    journal.alarms.root = NULL;
    journal.count += 2 * CAPACITY;
    atomic_store(&lmi_release_clock, 2 * journal.count);
}

LMI_ON_FORK(LMI_FORK_LEAVES, NULL, NULL, start_afresh_in_child)

void lmi_releases_begin(void)
{
    pthread_mutex_lock(&journal.lock);
    /* Sequentially consistent: lookups must see it before the monitor's read() lets the releasing thread go on. */
    atomic_store(&lmi_release_clock, 2 * journal.count + 1);
}

static void ring_alarm(struct lmi_alarm *alarm, uintptr_t start, uintptr_t end)
{
    if (alarm->count < LMI_ALARM_DEPTH)
        alarm->releases[alarm->count] =
            (struct lmi_release){lmi_max(start, alarm->range.start), lmi_min(end, alarm->range.end)};
    alarm->count++;
    atomic_store(&alarm->rang, true);
    if (alarm->bell && alarm->count == 1)
        sem_post(alarm->bell);
}

static void record(uintptr_t start, uintptr_t end)
{
    /* A reader that sees either store also sees the clock that tells it of the overwriting; see lmi_releases_read(). */
    atomic_store_explicit(&ring[journal.count % CAPACITY].start, start, memory_order_release);
    atomic_store_explicit(&ring[journal.count % CAPACITY].end, end, memory_order_release);
    journal.count++;
}

void lmi_releases_add(uintptr_t start, uintptr_t end)
{
    record(start, end);
    LMI_EACH_OVERLAP (range, &journal.alarms, start, end)
        ring_alarm(LMI_CONTAINER(range, struct lmi_alarm, range), start, end);
}

void lmi_releases_end(void)
{
    /* Publishes the ring; pairs with lmi_releases_settle(). */
    atomic_store_explicit(&lmi_release_clock, 2 * journal.count, memory_order_release);
    pthread_mutex_unlock(&journal.lock);
}

void lmi_releases_announce(uintptr_t start, uintptr_t end)
{
    lmi_releases_begin();
    lmi_releases_add(start, end);
    lmi_releases_end();
}

void lmi_releases_recall(uintptr_t start, uintptr_t end)
{
    lmi_releases_begin();
    record(start, end);
    lmi_releases_end();
}

uint64_t lmi_releases_settle(void)
{
    uint64_t first = atomic_load(&lmi_release_clock);
    uint64_t clock = first;
    for (unsigned round = 0; clock == first && clock % 2; clock = atomic_load(&lmi_release_clock))
        lmi_give_way(&round);
    return clock - clock % 2;
}

bool lmi_releases_read(uint64_t at, struct lmi_release *release)
{
    release->start = atomic_load_explicit(&ring[at / 2 % CAPACITY].start, memory_order_acquire);
    release->end = atomic_load_explicit(&ring[at / 2 % CAPACITY].end, memory_order_acquire);
    return (atomic_load(&lmi_release_clock) - at) / 2 + LMI_RELEASES_AT_ONCE < CAPACITY;
}

void lmi_alarm_set(struct lmi_alarm *alarm)
{
    pthread_mutex_lock(&journal.lock);
    lmi_ranges_insert(&journal.alarms, &alarm->range);
    pthread_mutex_unlock(&journal.lock);
}

void lmi_alarm_cancel(struct lmi_alarm *alarm)
{
    pthread_mutex_lock(&journal.lock);
    lmi_ranges_remove(&journal.alarms, &alarm->range);
    pthread_mutex_unlock(&journal.lock);
}

size_t lmi_alarm_take(struct lmi_alarm *alarm, struct lmi_release releases[LMI_ALARM_DEPTH])
{
    pthread_mutex_lock(&journal.lock);
    size_t count = alarm->count;
    if (count > LMI_ALARM_DEPTH) {
        releases[0] = (struct lmi_release){alarm->range.start, alarm->range.end};
        count = 1;
    } else {
        memcpy(releases, alarm->releases, count * sizeof *releases);
    }
    alarm->count = 0;
    pthread_mutex_unlock(&journal.lock);
    return count;
}

void lmi_give_way(unsigned *round)
{
    if ((*round)++ < YIELDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
}
