/* The shared-memory context: the process's table of regions, and the thread that hands them out while it has any. */
#include "lmngr/core/fork.h"
#include "lmngr/core/process.h"
#include "lmngr/nc/shm_link.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum { RETRY_US = 10000, RETRIES = 100, MOST_WAITING = 32, REQUEST_PATIENCE_MS = 200 };

/* A handle is the region's id, which is random. */
struct region {
    uintptr_t start, end;
    uintptr_t reach; /* the greatest end up to here, since regions may overlap */
    uint64_t id, offset;
    int fd;
};

/* Held to change the table, and so across starting and stopping the server. Locks nest in this order. */
static pthread_mutex_t change_lock = PTHREAD_MUTEX_INITIALIZER;
/* Held while the server has a client or changes its sockets, so that a fork copies neither halfway. */
static pthread_mutex_t serving = PTHREAD_MUTEX_INITIALIZER;
/* Guards what follows, and is never held across a wait. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static struct region *regions; /* by start */
static size_t count, capacity;
static uint64_t owner[2];
static pthread_t server;
static int listener = -1;
static int spare = -1; /* given up for a connection when the process has no other descriptor free */
/* The listener, and then the clients that have yet to ask, oldest first. */
static struct pollfd polled[1 + MOST_WAITING];
static size_t waiting;

/* ---- The server ---- */

static void close_sockets(void)
{
    for (; waiting > 0; waiting--)
        close(polled[waiting].fd);
    if (spare >= 0)
        close(spare);
    if (listener >= 0)
        close(listener);
    spare = listener = -1;
}

static int open_sockets(void)
{
    if ((listener = lmi_shm_listen(owner)) >= 0 && (spare = fcntl(listener, F_DUPFD_CLOEXEC, 0)) >= 0)
        return 0;
    int error = errno;
    close_sockets();
    return error;
}

static struct region *region_with_id(uint64_t id)
{
    for (size_t i = 0; id != 0 && i < count; i++)
        if (regions[i].id == id)
            return &regions[i];
    return NULL;
}

/* False if the client has yet to ask. */
static bool answer(int connection)
{
    uint64_t id;
    if (!lmi_shm_read_request(connection, &id))
        return false;
    const struct region *region = region_with_id(id);
    if (region)
        lmi_shm_grant(connection, owner, (struct lmi_shm_grant){region->offset, region->end - region->start},
                      region->fd);
    else
        lmi_shm_refuse(connection);
    return true;
}

/* Answers the waiting clients that have asked, and turns away the oldest `unwanted` if they have not. */
static void answer_waiting(size_t unwanted)
{
    size_t kept = 0;
    for (size_t i = 1; i <= waiting; i++) {
        if (answer(polled[i].fd))
            continue;
        if (i <= unwanted)
            lmi_shm_turn_away(polled[i].fd);
        else
            polled[++kept] = polled[i];
    }
    waiting = kept;
}

/* The server never waits for a client. False if one could not be accepted. */
static bool serve_clients(bool timed_out)
{
    answer_waiting(timed_out ? waiting : waiting == MOST_WAITING);
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0 && errno == EMFILE && polled[0].revents && (spare >= 0 || waiting > 0)) {
        if (spare >= 0)
            close(spare);
        else
            answer_waiting(1);
        spare = -1;
        connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    }
    bool healthy = connection >= 0 || errno == EAGAIN || !polled[0].revents;
    if (connection >= 0 && !answer(connection))
        polled[++waiting] = (struct pollfd){.fd = connection, .events = POLLIN};
    if (spare < 0)
        spare = fcntl(listener, F_DUPFD_CLOEXEC, 0);
    return healthy;
}

/* Once it runs, only this thread changes the sockets. */
static void *serve(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "lmngr-shm");
    for (unsigned failures = 0; listener >= 0;) {
        polled[0] = (struct pollfd){.fd = listener, .events = POLLIN};
        bool timed_out = poll(polled, 1 + waiting, waiting ? REQUEST_PATIENCE_MS : -1) == 0;
        pthread_mutex_lock(&serving);
        pthread_rwlock_rdlock(&lock);
        bool stop = count == 0;
        failures = stop || serve_clients(timed_out) ? 0 : failures + 1;
        /* Closing the listener is the only way to turn away clients that cannot be accepted. */
        if (failures == RETRIES) {
            close_sockets();
            (void)open_sockets();
            failures = 0;
        }
        pthread_rwlock_unlock(&lock);
        pthread_mutex_unlock(&serving);
        if (stop)
            break;
        if (failures > 0)
            usleep(RETRY_US);
    }
    return NULL;
}

/* Needs both locks. */
static int start_server(void)
{
    if (owner[0] == 0 && owner[1] == 0 && getrandom(owner, sizeof owner, 0) < 0)
        return errno;
    int error = open_sockets();
    if (error == 0 && (error = lmi_start_thread(&server, serve, NULL)) != 0)
        close_sockets();
    return error;
}

/* ---- The table ---- */

/* The number of regions that start at or before the address. */
static size_t count_up_to(uintptr_t addr)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (regions[middle].start <= addr)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void update_reach(size_t from)
{
    for (size_t i = from; i < count; i++)
        regions[i].reach = lmi_max(regions[i].end, i > 0 ? regions[i - 1].reach : 0);
}

static void free_table(void)
{
    free(regions);
    regions = NULL;
    count = capacity = 0;
}

static int insert(const lmngr_region *region, uint64_t id)
{
    if (count == capacity) {
        struct region *larger = realloc(regions, (2 * capacity + 4) * sizeof *regions);
        if (!larger)
            return ENOMEM;
        regions = larger;
        capacity = 2 * capacity + 4;
    }
    int error = count == 0 ? start_server() : 0;
    if (error != 0) {
        free_table();
        return error;
    }
    uintptr_t start = (uintptr_t)region->addr;
    size_t place = count_up_to(start);
    /* Before its equals, so that a lookup keeps giving the key that peers may already have attached. */
    while (place > 0 && regions[place - 1].start == start)
        place--;
    memmove(&regions[place + 1], &regions[place], (count++ - place) * sizeof *regions);
    regions[place] = (struct region){
        .start = start, .end = start + region->len, .id = id, .offset = region->offset, .fd = region->fd};
    update_reach(place);
    return 0;
}

static void lock_all(void)
{
    pthread_mutex_lock(&change_lock);
    pthread_rwlock_wrlock(&lock);
}

static void unlock_all(void)
{
    pthread_rwlock_unlock(&lock);
    pthread_mutex_unlock(&change_lock);
}

static int shm_reg(void *arg, const lmngr_region *region, void **handle)
{
    (void)arg;
    if (region->fd < 0)
        return EBADF;
    uint64_t id = 0;
    while (id == 0)
        if (getrandom(&id, sizeof id, 0) < 0 && errno != EINTR)
            return errno;
    lock_all();
    int error = insert(region, id);
    *handle = (void *)(uintptr_t)id;
    unlock_all();
    return error;
}

static int shm_dereg(void *arg, void *handle)
{
    (void)arg;
    lock_all();
    struct region *region = region_with_id((uintptr_t)handle); /* a forked child has none of its parent's */
    if (region) {
        size_t place = (size_t)(region - regions);
        memmove(region, region + 1, (--count - place) * sizeof *region);
        update_reach(place);
    }
    if (region && count == 0) {
        free_table();
        shutdown(listener, SHUT_RDWR);
        pthread_rwlock_unlock(&lock);
        pthread_join(server, NULL);
        pthread_rwlock_wrlock(&lock);
        close_sockets();
    }
    unlock_all();
    return 0;
}

static void before_fork(void)
{
    pthread_mutex_lock(&change_lock);
    pthread_mutex_lock(&serving);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&serving);
    pthread_mutex_unlock(&change_lock);
}

/* The child is a new owner, with no regions and none of the parent's readers. */
static void start_afresh(void)
{
    close_sockets();
    count = 0;
    owner[0] = owner[1] = 0;
    lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    after_fork();
}

LMI_ON_FORK(LMI_FORK_CONTEXTS, before_fork, after_fork, start_afresh)

lmngr_status lmngr_nc_create_shm(lmngr_nc **nc)
{
    static const lmngr_nc_ops ops = {
        .struct_size = sizeof ops, .name = "shm", .reg = shm_reg, .dereg = shm_dereg, .flags = LMNGR_NC_NO_PIN};
    return lmngr_nc_create(&ops, NULL, nc);
}

lmngr_shm_key lmi_shm_key_of(const void *handle, size_t len)
{
    pthread_rwlock_rdlock(&lock);
    lmngr_shm_key key = {{owner[0], owner[1]}, (uintptr_t)handle, len};
    pthread_rwlock_unlock(&lock);
    return key;
}

lmngr_status lmngr_shm_find(const void *addr, size_t len, lmngr_shm_key *key, size_t *offset)
{
    if (!key || !offset)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_shm_find: an output is NULL");
    uintptr_t start = (uintptr_t)addr, end;
    lmngr_status status = LMNGR_ERR_NOT_FOUND;
    if (__builtin_add_overflow(start, lmi_max(len, 1), &end))
        return status;
    pthread_rwlock_rdlock(&lock);
    for (size_t i = count_up_to(start); status != LMNGR_OK && i-- > 0 && regions[i].reach >= end;) {
        const struct region *region = &regions[i];
        if (region->end >= end) {
            *key = (lmngr_shm_key){{owner[0], owner[1]}, region->id, region->end - region->start};
            *offset = start - region->start;
            status = LMNGR_OK;
        }
    }
    pthread_rwlock_unlock(&lock);
    return status;
}
