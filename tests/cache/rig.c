#include "tests/cache/rig.h"

#include "lmngr/nc/nc.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct rig rig;

static int pass_reg(void *arg, const lmngr_region *region, void **handle)
{
    if (rig.inside)
        rig.inside();
    if (rig.capacity && rig.live == rig.capacity)
        return ENOMEM;
    struct rig_handle *made = calloc(1, sizeof *made);
    CHECK(made);
    const lmngr_nc *device = arg;
    bool real = !rig.real_every || (uintptr_t)region->addr / PAGE % rig.real_every == 0;
    int error = real ? device->ops.reg(device->arg, region, &made->real) : 0;
    if (error) {
        free(made);
        return error;
    }
    rig.live++;
    made->serial = ++rig.made;
    *handle = made;
    return 0;
}

static int pass_dereg(void *arg, void *handle)
{
    if (rig.inside)
        rig.inside();
    const lmngr_nc *device = arg;
    struct rig_handle *made = handle;
    CHECK(!made->real || device->ops.dereg(device->arg, made->real) == 0);
    free(made);
    rig.live--;
    return 0;
}

void rig_start(const lmngr_rcache_params *params)
{
    rig.device = device_open();
    rig.live = rig.made = 0;
    lmngr_nc_ops ops = {sizeof ops,
                        "rig",
                        pass_reg,
                        pass_dereg,
                        .max_reg_bytes = rig.max_reg_bytes,
                        .flags = rig.real_every ? LMNGR_NC_NO_PIN : 0};
    OK(lmngr_nc_create(&ops, rig.device, &rig.nc));
    OK(lmngr_rcache_create(params, &rig.cache));
    OK(lmngr_rcache_append_nc(rig.cache, rig.nc));
}

void rig_end(void)
{
    OK(lmngr_rcache_destroy(rig.cache));
    CHECK(rig.live == 0);
    OK(lmngr_nc_destroy(rig.nc));
    device_close(rig.device);
}

lmngr_rcache_stats stats_of(lmngr_rcache *cache)
{
    lmngr_rcache_stats stats = {.struct_size = sizeof stats};
    OK(lmngr_rcache_get_stats(cache, &stats));
    return stats;
}

lmngr_reg *hold(const void *addr, size_t len)
{
    lmngr_reg *reg = NULL;
    OK(lmngr_rcache_get(rig.cache, addr, len, READ, &reg));
    return reg;
}

bool hits(const void *addr, size_t len)
{
    int before = rig.made;
    lmngr_rcache_put(hold(addr, len));
    return rig.made == before;
}

uint64_t read_through(const lmngr_reg *reg, const void *addr)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const struct rig_handle *handle = lmngr_reg_handle(reg, rig.nc);
    CHECK(handle && handle->real);
    pthread_mutex_lock(&lock);
    uint64_t word = device_read(handle->real, addr);
    pthread_mutex_unlock(&lock);
    return word;
}

bool is_stale(void *addr, size_t len)
{
    static _Atomic uint64_t words;
    uint64_t *first = addr, *last = first + len / sizeof *last - 1;
    uint64_t word = *first = *last = ++words;
    lmngr_reg *reg = hold(addr, len);
    bool stale = read_through(reg, first) != word || read_through(reg, last) != word;
    lmngr_rcache_put(reg);
    return stale;
}

char *map_pages(size_t count)
{
    char *pages = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

/* Between inaccessible pages, or the kernel would merge it with a neighbour, which would then be watched too. */
char *map_fenced(size_t count)
{
    char *fenced = mmap(NULL, (count + 2) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(fenced != MAP_FAILED);
    map_over(fenced + PAGE, count * PAGE);
    return fenced + PAGE;
}

char *map_file(void *addr, size_t count)
{
    int fd = memfd_create("rig", MFD_CLOEXEC);
    CHECK(ftruncate(fd, (off_t)(count * PAGE)) == 0);
    char *pages = mmap(addr, count * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | (addr ? MAP_FIXED : 0), fd, 0);
    CHECK(pages != MAP_FAILED && close(fd) == 0);
    return pages;
}

void map_over(void *addr, size_t len)
{
    CHECK(mmap(addr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == addr);
}

bool is_watched(const void *addr)
{
    FILE *smaps = fopen("/proc/self/smaps", "re");
    CHECK(smaps);
    bool inside = false, watched = false;
    for (char line[512], *rest; fgets(line, sizeof line, smaps);) {
        uintptr_t start = strtoull(line, &rest, 16);
        if (*rest == '-')
            inside = start <= (uintptr_t)addr && (uintptr_t)addr < strtoull(rest + 1, NULL, 16);
        else if (inside && strncmp(line, "VmFlags:", 8) == 0)
            watched = strstr(line, " uw") != NULL;
    }
    fclose(smaps);
    return watched;
}

size_t scaled(size_t rounds)
{
    return getenv("GUEST") ? rounds / 20 : SANITIZED || getenv("NEIGHBOUR") ? rounds / 5 : rounds;
}
