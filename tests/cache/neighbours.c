/* Other libraries that take an interest in releases. CMakeLists.txt preloads one and names it in $NEIGHBOUR. */
#include "tests/cache/rig.h"
#include <dlfcn.h>
#include <stdlib.h>

enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };

static atomic_int fired;

static bool neighbour_is(const char *name)
{
    const char *neighbour = getenv("NEIGHBOUR");
    return neighbour && strcmp(neighbour, name) == 0;
}

static void *symbol(const char *name)
{
    void *found = dlsym(RTLD_DEFAULT, name);
    CHECK(found);
    return found;
}

static void ucx_hook(int type, void *event, void *arg)
{
    (void)type, (void)event, (void)arg;
    fired++;
}

static void openmpi_hook(void *addr, size_t len, void *arg, bool from_allocator)
{
    (void)addr, (void)len, (void)arg, (void)from_allocator;
    fired++;
}

static void start_ucx(void)
{
    int8_t (*set_handler)(int, int, void (*)(int, void *, void *), void *) = symbol("ucm_set_event_handler");
    CHECK(set_handler(UCM_EVENT_VM_UNMAPPED, 0, ucx_hook, NULL) == 0);
}

static void start_openmpi(void)
{
    int (*init)(int *, char ***) = symbol("opal_init");
    int (*open_framework)(void *, int) = symbol("mca_base_framework_open");
    int (*add_hook)(void (*)(void *, size_t, void *, bool), void *) = symbol("opal_mem_hooks_register_release");
    CHECK(init(NULL, NULL) == 0 && open_framework(symbol("opal_memory_base_framework"), 0) == 0);
    CHECK(add_hook(openmpi_hook, NULL) == 0);
}

void neighbour_start(void)
{
    if (neighbour_is("ucx"))
        start_ucx();
    else if (neighbour_is("openmpi"))
        start_openmpi();
    else if (neighbour_is("jemalloc"))
        symbol("mallctl");
    else if (neighbour_is("mimalloc"))
        symbol("mi_version");
}

/* Their hooks still fire for memory that we watch. */
void neighbour_end(void)
{
    if (!neighbour_is("ucx") && !neighbour_is("openmpi"))
        return;
    char *page = map_pages(1);
    lmngr_rcache_put(hold(page, PAGE));
    int before = fired;
    CHECK(munmap(page, PAGE) == 0);
    CHECK(fired > before);
}

bool heap_is_glibcs(void)
{
    return !SANITIZED && !neighbour_is("jemalloc") && !neighbour_is("mimalloc");
}
