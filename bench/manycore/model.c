/* A cost model of a many-core node, for real code that runs on a small one.
 *
 * Each rank keeps a clock, and a table that all ranks share says who holds each cache line of shared memory and when it
 * was written. A miss costs the latency of its distance, ten misses overlap, and a repeated poll costs nothing.
 * Prefetches, cache capacity and the total bandwidth of links are not modelled. */
#include "model.h"

#include "charge.h"
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 256, WORDS = MOST_RANKS / 64, LINE_BYTES = 64, LINES = 1 << 23, MOST_MAPS = 4096, OVERLAP = 10 };
enum { POLL_BITS = 10, RUN_BITS = 8 };

static const double ACCESS_NS = 0.3, PRIVATE_LINE_NS = 3, EACH_READER_NS = 2, UPDATE_NS = 5, SYSTEM_CALL_NS = 700;
static const uint64_t HASH_FACTOR = 0x9e3779b97f4a7c15;

struct line {
    uint64_t key, holders[WORDS];
    double visible; /* when the last store was */
    int writer, readers, lock;
};

static struct {
    int arrived, pids[MOST_RANKS];
    struct cost costs[MOST_RANKS];
    struct line lines[LINES];
} * world;

static struct map {
    uintptr_t start, end, key;
} maps[MOST_MAPS];

static struct poll {
    const void *code;
    uintptr_t address;
    uint64_t event;
    double pending;
} polls[1 << POLL_BITS];

static int me, ranks, map_count, per_cache, per_package, meetings;
static double latency[DISTANCES];
static uint64_t nearby[DISTANCES][WORDS];

/* The clock: when the call began, when the next access can start, and when all loads and all stores so far have ended.
 * `pending` is work since the last event, which may turn out to have been a wait. */
static double start, issued, loaded, stored, pending;
static uint64_t event;
static struct cost cost;
static __thread __attribute__((tls_model("initial-exec"))) bool active;

static _Noreturn void stop(const char *reason)
{
    fprintf(stderr, "manycore: %s\n", reason);
    exit(1);
}

static double later(double a, double b)
{
    return a > b ? a : b;
}

static uint64_t bit_of(int rank)
{
    return UINT64_C(1) << rank % 64;
}

static int distance(int rank)
{
    return rank / per_cache == me / per_cache ? 0 : rank / per_package == me / per_package ? 1 : 2;
}

static bool held_at(const struct line *line, int far)
{
    uint64_t any = 0;
    for (int word = 0; word < WORDS; word++)
        any |= line->holders[word] & nearby[far][word];
    return any;
}

/* Work counts once something comes of it. */
static void settle(void)
{
    issued += pending;
    pending = 0;
    event++;
}

static struct line *lock_line(uint64_t key)
{
    uint64_t first = ((key >> 4) * HASH_FACTOR >> 32) + (key & 15);
    for (uint64_t probe = 0; probe < LINES; probe++) {
        struct line *line = &world->lines[(first + 17 * probe) % LINES];
        if (!line->key)
            __sync_bool_compare_and_swap(&line->key, 0, key);
        if (line->key != key)
            continue;
        while (__sync_lock_test_and_set(&line->lock, 1))
            sched_yield();
        return line;
    }
    stop("the ranks use more shared memory than the table of lines covers");
}

/* True if it misses. */
static bool load(struct line *line)
{
    if (line->holders[me / 64] & bit_of(me))
        return false;
    settle();
    int far = held_at(line, 0) ? 0 : held_at(line, 1) || !held_at(line, 2) ? 1 : 2;
    double arrives = later(issued + latency[far],
                           line->visible + latency[distance(line->writer)] + EACH_READER_NS * line->readers++);
    issued = line->visible > issued ? arrives : issued + latency[far] / OVERLAP;
    loaded = later(loaded, arrives);
    line->holders[me / 64] |= bit_of(me);
    cost.lines[far]++;
    return true;
}

static void store(struct line *line)
{
    settle();
    double wait = held_at(line, 2) ? latency[2] : held_at(line, 1) ? latency[1] : held_at(line, 0) ? latency[0] : 0;
    stored = later(stored, later(issued, loaded) + wait);
    issued += wait / OVERLAP;
    for (int word = 0; word < WORDS; word++)
        line->holders[word] = word == me / 64 ? bit_of(me) : 0;
    line->visible = stored;
    line->writer = me;
    line->readers = 0;
}

/* The same load again, with nothing new between, is one turn of a wait. */
static void note_poll(const void *code, uintptr_t address)
{
    static unsigned turns;
    struct poll *poll = &polls[((uintptr_t)code * 31 + address) * HASH_FACTOR >> (64 - POLL_BITS)];
    if (poll->code == code && poll->address == address && poll->event == event) {
        if (poll->pending < pending)
            pending = poll->pending;
        if (++turns % 32 == 0)
            sched_yield();
    }
    *poll = (struct poll){code, address, event, pending};
}

static const struct map *find_map(uintptr_t at)
{
    for (int low = 0, high = map_count; low < high;) {
        int middle = (low + high) / 2;
        if (at < maps[middle].start)
            high = middle;
        else if (at >= maps[middle].end)
            low = middle + 1;
        else
            return &maps[middle];
    }
    return NULL;
}

void charge_access(const volatile void *address, size_t len, int how, const void *code)
{
    if (!active || len == 0)
        return;
    uintptr_t at = (uintptr_t)address;
    const struct map *map = find_map(at);
    size_t lines = len / LINE_BYTES;
    pending += len <= LINE_BYTES ? ACCESS_NS : (double)lines * PRIVATE_LINE_NS / 2;
    if (lines >= 4)
        settle();
    for (uintptr_t number = at / LINE_BYTES; map && number <= (at + len - 1) / LINE_BYTES; number++) {
        struct line *line = lock_line(map->key + number - map->start / LINE_BYTES);
        bool hit = (how & LOAD) && !load(line);
        if (how & STORE)
            store(line);
        __sync_lock_release(&line->lock);
        if (how == LOAD && hit && len <= 8)
            note_poll(code, at);
    }
    if (how == (LOAD | STORE))
        issued = later(issued, later(loaded, stored)) + UPDATE_NS;
}

/* Reporting keeps loops from being vectorised, so a run of elements is charged once in 32 bytes. */
void charge_element(const void *address, size_t len, int how, const void *code)
{
    static uintptr_t expected[1 << RUN_BITS];
    if (!active)
        return;
    uintptr_t at = (uintptr_t)address, *next = &expected[(uintptr_t)code * HASH_FACTOR >> (64 - RUN_BITS)];
    bool goes_on = *next == at && at % 32;
    *next = at + len;
    if (!goes_on)
        charge_access(address, len, how, code);
}

void charge_fence(void)
{
    if (active)
        issued = later(issued, stored);
}

void charge_single_copy(pid_t peer, size_t len)
{
    long lines = (long)(len / LINE_BYTES);
    for (int rank = 0; active && rank < ranks; rank++) {
        if (world->pids[rank] != peer)
            continue;
        settle();
        issued = later(issued, loaded) + SYSTEM_CALL_NS +
                 (double)lines * (PRIVATE_LINE_NS + latency[distance(rank)] / OVERLAP);
        cost.lines[distance(rank)] += lines;
    }
}

static void meet(void)
{
    __sync_fetch_and_add(&world->arrived, 1);
    meetings++;
    while (__atomic_load_n(&world->arrived, __ATOMIC_SEQ_CST) < meetings * ranks)
        sched_yield();
}

void model_open(int rank, int size)
{
    const char *path = getenv("MODEL_FILE"), *machine = getenv("MODEL_MACHINE");
    if (!path || !machine || size > MOST_RANKS ||
        sscanf(machine, "%d %d %lf %lf %lf", &per_cache, &per_package, latency, latency + 1, latency + 2) != 5)
        stop("start this by bench/manycore/run, with at most 256 ranks");
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    if (fd < 0 || ftruncate(fd, sizeof *world) != 0 ||
        (world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
        stop("cannot make the table of lines; make room in /dev/shm");
    close(fd);
    me = rank;
    ranks = size;
    world->pids[me] = getpid();
    for (int other = 0; other < ranks; other++)
        if (other != me)
            nearby[distance(other)][other / 64] |= bit_of(other);
}

void model_find_shared_memory(void)
{
    FILE *file = fopen("/proc/self/maps", "r");
    if (!file)
        stop("cannot read /proc/self/maps");
    unsigned long from, to, offset, inode;
    char kind;
    map_count = 0;
    while (map_count < MOST_MAPS &&
           fscanf(file, "%lx-%lx %*3s%c %lx %*s %lu%*[^\n]", &from, &to, &kind, &offset, &inode) == 5)
        if (kind == 's')
            maps[map_count++] = (struct map){from, to, (inode + 1) << 34 | offset / LINE_BYTES};
    fclose(file);
}

void model_begin(void)
{
    meet();
    issued = loaded = stored = start = 1e9 * meetings;
    pending = 0;
    event++;
    cost = (struct cost){0};
    active = true;
}

struct cost model_end(void)
{
    active = false;
    cost.ns = later(issued + pending, loaded) - start;
    world->costs[me] = cost;
    meet();
    struct cost all = {0};
    for (int rank = 0; rank < ranks; rank++) {
        all.ns = later(all.ns, world->costs[rank].ns);
        for (int far = 0; far < DISTANCES; far++)
            all.lines[far] += world->costs[rank].lines[far];
    }
    return all;
}
