/* A cache over a context that really pins pages, and a way to read through its registrations. */
#ifndef CACHE_RIG_H
#define CACHE_RIG_H

#include "lmngr/core/process.h"
#include "tests/pool/support.h"
#include <sys/mman.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#elif defined(__has_feature)
#define SANITIZED (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define SANITIZED false
#endif

#define PAGE lmi_page_size()
#define READ LMNGR_ACCESS_READ
#define READ_WRITE (LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE)

/* device_uring.c or device_verbs.c. Only one thread reads at a time. */
lmngr_nc *device_open(void);
void device_close(lmngr_nc *nc);
uint64_t device_read(void *handle, const void *addr);
extern const bool device_pins_read_only, device_hides_pages_from_children;

/* The rig's context passes registrations on to the device, keeping accounts and injecting faults. */
struct rig {
    lmngr_rcache *cache;
    lmngr_nc *nc, *device;
    atomic_int live, made;
    int capacity;      /* refuses with ENOMEM beyond this many, unless it is 0 */
    size_t real_every; /* if set, only every so many pages reach the device, to stay within the lock limit */
    size_t max_reg_bytes;
    void (*inside)(void); /* runs in each callback */
};
extern struct rig rig;

struct rig_handle {
    void *real;
    int serial; /* rig.made just after it was made */
};

/* START(.max_entries = 3) */
#define START(...) rig_start(&(lmngr_rcache_params){.struct_size = sizeof(lmngr_rcache_params), __VA_ARGS__})
void rig_start(const lmngr_rcache_params *params);
/* Checks that everything is deregistered. */
void rig_end(void);

lmngr_rcache_stats stats_of(lmngr_rcache *cache);
#define STATS stats_of(rig.cache)

#define WITH(...) (&(lmngr_get_params){.struct_size = sizeof(lmngr_get_params), __VA_ARGS__})

lmngr_reg *hold(const void *addr, size_t len);
/* A get and a put. True if it registered nothing. */
bool hits(const void *addr, size_t len);
/* The word at `addr`, as the device sees it. */
uint64_t read_through(const lmngr_reg *reg, const void *addr);
/* Writes a new word at both ends of the range, and says whether a get of it sees something else. */
bool is_stale(void *addr, size_t len);

char *map_pages(size_t count);
char *map_fenced(size_t count);
/* Shares a new file's pages, at `addr` unless that is NULL. */
char *map_file(void *addr, size_t count);
void map_over(void *addr, size_t len);
bool is_watched(const void *addr);

/* Fewer rounds under an emulator or a sanitizer. */
size_t scaled(size_t rounds);

/* neighbours.c: another library's allocator or hooks, as $NEIGHBOUR says. */
void neighbour_start(void);
void neighbour_end(void);
bool heap_is_glibcs(void);

#endif
