/* The built-in kinds of memory. */
#include "lmngr/core/collapse.h"
#include "lmngr/core/numa.h"
#include "lmngr/mpool/mpool.h"
#include "lmngr/pool/memory.h"
#include <errno.h>
#include <sys/mman.h>

static struct lmi_memory_plan heap_plan = {.huge_pages = LMNGR_HUGE_OFF, .numa_node = LMI_NO_NODE, .anonymous = true};
static struct lmi_memory_plan huge_plan = {
    .huge_pages = LMNGR_HUGE_PREFER, .numa_node = LMI_NO_NODE, .anonymous = true};
static struct lmi_memory_plan shared_plan = {.huge_pages = LMNGR_HUGE_OFF, .numa_node = LMI_NO_NODE};

static int map(void *plan, lmngr_region *region)
{
    struct lmi_memory memory;
    lmngr_status status = lmi_memory_map(&memory, plan, region->len, LMI_HUGE_PAGE);
    if (status != LMNGR_OK)
        return status == LMNGR_ERR_LIMIT ? EFBIG : errno == EMFILE ? EMFILE : ENOMEM;
    madvise(memory.base, memory.len, MADV_DOFORK); /* unlike a pool's, this memory holds the program's data */
    region->addr = memory.base;
    region->len = memory.len;
    region->fd = memory.fd;
    return 0;
}

static void unmap(void *plan, const lmngr_region *region)
{
    (void)plan;
    lmi_memory_unmap(&(struct lmi_memory){.base = region->addr, .len = region->len, .fd = region->fd}, false);
}

/* A hole in the file takes the pages from every peer that maps it, too. */
static void discard(void *plan, const lmngr_region *part)
{
    (void)plan;
    madvise(part->addr, part->len, part->fd < 0 ? MADV_DONTNEED : MADV_REMOVE);
}

const lmngr_mpool_component lmi_heap_component = {sizeof lmi_heap_component, "heap", &heap_plan, map, unmap, discard};
const lmngr_mpool_component lmi_huge_component = {sizeof lmi_huge_component, "huge", &huge_plan, map, unmap, NULL};
const lmngr_mpool_component lmi_shared_component = {
    sizeof lmi_shared_component, "shared", &shared_plan, map, unmap, discard};
