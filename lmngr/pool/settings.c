/* Turning a caller's parameters and the options into a pool's shape and a plan for its memory. */
#include "lmngr/core/numa.h"
#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include "lmngr/pool/pool.h"
#include <sys/mman.h>
#include <sys/stat.h>

/* Beyond any address space, and far enough from SIZE_MAX that sums over all contexts cannot wrap. */
#define LARGEST_POOL (SIZE_MAX >> 7)

static lmngr_status check_block(size_t block_size, size_t alignment)
{
    if (!lmi_is_power_of_two(alignment))
        return LMI_FAIL(LMNGR_ERR_ARG, "the alignment is %zu, which is not a power of two", alignment);
    if (block_size == 0 || block_size > LARGEST_POOL || alignment > LARGEST_POOL)
        return LMI_FAIL(LMNGR_ERR_ARG, "a block of %zu bytes aligned to %zu is %s", block_size, alignment,
                        block_size ? "too large" : "empty");
    return LMNGR_OK;
}

lmngr_status lmi_pool_shape(const lmngr_params *params, size_t block_size, size_t list_size, size_t alignment,
                            struct lmi_shape *shape)
{
    lmngr_status status = check_block(block_size, alignment);
    if (status != LMNGR_OK)
        return status;
    size_t stride = lmi_align_up(block_size, alignment), most = lmi_max(list_size, params->max_list_size);
    if (list_size == 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the list size is 0; a pool needs at least one block");
    if (params->max_list_size != 0 && params->max_list_size < list_size)
        return LMI_FAIL(LMNGR_ERR_ARG, "the list size is %zu, above max_list_size of %zu", list_size,
                        params->max_list_size);
    if (most > LMI_MOST_BLOCKS || most > LARGEST_POOL / stride)
        return LMI_FAIL(LMNGR_ERR_ARG, "%zu blocks of %zu bytes are too many; a pool has at most %zu of that size",
                        most, stride, lmi_min(LMI_MOST_BLOCKS, LARGEST_POOL / stride));
    *shape = (struct lmi_shape){.block_size = block_size,
                                .alignment = alignment,
                                .stride = stride,
                                .first = list_size,
                                .grow_by = lmi_min(params->grow_by ? params->grow_by : list_size, most),
                                .most = most};
    return LMNGR_OK;
}

static lmngr_status default_size(size_t *value, enum lmi_option option)
{
    if (*value != 0)
        return LMNGR_OK;
    lmngr_status status = lmi_option(option, value);
    if (status == LMNGR_OK && (option == LMI_OPT_ALIGNMENT ? !lmi_is_power_of_two(*value) : *value == 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "%s is \"%s\", but it must be %s", lmi_option_row(option)->name,
                        lmi_option_text(option), option == LMI_OPT_ALIGNMENT ? "a power of two" : "at least 1");
    return status;
}

/* At least one, so that memory too small for any is reported as such by init. */
static size_t blocks_that_fit(const lmngr_region *given, size_t block_size, size_t alignment)
{
    size_t skipped = lmi_min(given->len, lmi_memory_skipped(given, alignment));
    return lmi_max(1, (given->len - skipped) / lmi_align_up(block_size, alignment));
}

static lmngr_status choose_shape(lmngr_params *params, const lmngr_region *given, struct lmi_shape *shape)
{
    lmngr_status status;
    if ((status = default_size(&params->block_size, LMI_OPT_BLOCK_SIZE)) != LMNGR_OK ||
        (status = default_size(&params->alignment, LMI_OPT_ALIGNMENT)) != LMNGR_OK ||
        (status = check_block(params->block_size, params->alignment)) != LMNGR_OK)
        return status;
    size_t list_size = params->list_size;
    if (list_size == 0 && given->len > 0 && params->max_list_size == 0)
        list_size = blocks_that_fit(given, params->block_size, params->alignment);
    if ((status = default_size(&list_size, LMI_OPT_LIST_SIZE)) != LMNGR_OK)
        return status;
    if (params->list_size == 0 && params->max_list_size != 0)
        list_size = lmi_min(list_size, params->max_list_size);
    return lmi_pool_shape(params, params->block_size, list_size, params->alignment, shape);
}

static bool is_mapped(const lmngr_region *given)
{
    uintptr_t start = lmi_align_down((uintptr_t)given->addr, lmi_page_size());
    return msync((void *)start, (uintptr_t)given->addr + given->len - start, MS_ASYNC) == 0;
}

static lmngr_status read_given_memory(const lmngr_params *params, lmngr_region *given)
{
    lmngr_status status = lmi_read_struct(given, sizeof *given, params->memory, "lmngr_region");
    if (status != LMNGR_OK || !params->memory)
        return status;
    if (params->huge_pages > LMNGR_HUGE_OFF || params->placement || params->flags & LMNGR_POOL_PRIVATE)
        return LMI_FAIL(LMNGR_ERR_ARG, "a pool over the caller's memory cannot choose its pages or their placement");
    if ((status = lmi_region_check_kind(given)) != LMNGR_OK)
        return status;
    bool on_host = given->kind == LMNGR_MEMORY_HOST;
    if ((!given->addr && given->kind != LMNGR_MEMORY_DMABUF) || given->len == 0 ||
        given->len > UINTPTR_MAX - (uintptr_t)given->addr || (on_host && !is_mapped(given)))
        return LMI_FAIL(LMNGR_ERR_ARG, "the pool's memory, %zu bytes at %p, is empty or not all mapped", given->len,
                        given->addr);
    if (given->kind == LMNGR_MEMORY_DEVICE)
        given->fd = -1;
    struct stat file;
    if (on_host && given->fd >= 0 &&
        (fstat(given->fd, &file) != 0 || given->offset > (size_t)file.st_size ||
         given->len > (size_t)file.st_size - given->offset))
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "descriptor %d does not hold %zu bytes at offset %zu; set fd to -1 if the pool's "
                        "memory has no file",
                        given->fd, given->len, given->offset);
    return LMNGR_OK;
}

static lmngr_status choose_node(const lmngr_params *params, int *node)
{
    *node = LMI_NO_NODE;
    if ((params->device && params->placement != LMNGR_PLACE_DEVICE) ||
        (params->numa_node != 0 && params->placement != LMNGR_PLACE_NODE))
        return LMI_FAIL(LMNGR_ERR_ARG, "`device` needs LMNGR_PLACE_DEVICE, and `numa_node` needs LMNGR_PLACE_NODE");
    switch (params->placement) {
    case LMNGR_PLACE_DEFAULT:
        return LMNGR_OK;
    case LMNGR_PLACE_NODE:
        return lmi_numa_check(*node = params->numa_node);
    case LMNGR_PLACE_CALLER:
        return lmi_numa_caller(node);
    case LMNGR_PLACE_DEVICE:
        return params->device ? lmi_numa_of_device(params->device, node)
                              : LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_PLACE_DEVICE needs the device's name");
    }
    return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_params.placement is %d, which is not a placement", (int)params->placement);
}

static lmngr_status choose_pages(const lmngr_params *params, struct lmi_memory_plan *plan)
{
    plan->anonymous = params->flags & LMNGR_POOL_PRIVATE;
    plan->huge_pages = params->huge_pages;
    if (params->huge_pages != LMNGR_HUGE_DEFAULT)
        return LMNGR_OK;
    size_t choice = 0;
    lmngr_status status = lmi_option(LMI_OPT_HUGE_PAGES, &choice);
    plan->huge_pages = (lmngr_huge_pages)(LMNGR_HUGE_OFF + choice);
    return status;
}

lmngr_status lmi_pool_configure(lmngr_pool *pool, const lmngr_params *theirs)
{
    lmngr_params *params = &pool->params;
    lmngr_status status = lmi_read_struct(params, sizeof *params, theirs, "lmngr_params");
    if (status != LMNGR_OK)
        return status;
    if (params->access & ~LMI_KNOWN_ACCESS || params->flags & ~(size_t)LMNGR_POOL_PRIVATE ||
        (unsigned)params->huge_pages > LMNGR_HUGE_REQUIRE)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_params has an unknown value: access is %#x, flags %#zx, huge_pages %d",
                        params->access, params->flags, (int)params->huge_pages);
    params->access = params->access ? params->access : LMNGR_ACCESS_ALL;
    if ((status = read_given_memory(params, &pool->plan.given)) != LMNGR_OK ||
        (status = choose_shape(params, &pool->plan.given, &pool->shape)) != LMNGR_OK ||
        (status = choose_pages(params, &pool->plan)) != LMNGR_OK)
        return status;
    status = choose_node(params, &pool->plan.numa_node);
    params->device = NULL;
    params->memory = NULL;
    return status;
}
