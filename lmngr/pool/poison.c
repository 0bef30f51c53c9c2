#include "lmngr/pool/poison.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND 0
#define VALGRIND_MAKE_MEM_NOACCESS(addr, len) 0
#define VALGRIND_MAKE_MEM_DEFINED(addr, len) 0
#endif

/* One shadow byte covers this much, and threads must not share one. */
enum { ASAN_GRANULE = 8 };

typedef void asan_marker(const volatile void *addr, size_t len);
__attribute__((weak, visibility("default"))) asan_marker __asan_poison_memory_region, __asan_unpoison_memory_region;

bool lmi_poison_wanted(void)
{
    return __asan_poison_memory_region || RUNNING_ON_VALGRIND;
}

static void mark_whole_granules(asan_marker *mark, void *addr, size_t len)
{
    uintptr_t start = lmi_align_up((uintptr_t)addr, ASAN_GRANULE);
    uintptr_t end = lmi_align_down((uintptr_t)addr + len, ASAN_GRANULE);
    if (mark && start < end)
        mark((void *)start, end - start);
}

void lmi_poison(void *addr, size_t len)
{
    mark_whole_granules(__asan_poison_memory_region, addr, len);
    (void)VALGRIND_MAKE_MEM_NOACCESS(addr, len);
}

void lmi_unpoison(void *addr, size_t len)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(addr, len);
    /* Defined, since Valgrind cannot see a device or a peer write. */
    (void)VALGRIND_MAKE_MEM_DEFINED(addr, len);
}
