#include "tests/pool/support.h"

#include "lmngr/core/budget.h"
#include <lmngr/shm.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

Test(limits, the_lock_limit_error_gives_the_limit_the_need_and_the_remedy)
{
    static const size_t limits[] = {0, 64 * KIB, 8 * MIB};
    struct mock mocks[4];
    lmngr_pool *pool = MAKE_POOL(.list_size = 48);
    for (size_t i = 0; i < LMI_COUNT(mocks); i++) {
        mock_start(&mocks[i], 0, PINS);
        OK(lmngr_append_nc(pool, mocks[i].nc));
    }
    for (size_t i = 0; i < LMI_COUNT(limits); i++) {
        char limit[32];
        snprintf(limit, sizeof limit, "is %zu bytes", limits[i]);
        bind_to_lock_limit(limits[i]);
        FAILS(LMNGR_ERR_LIMIT, lmngr_init(pool), "12582912 bytes");
        CHECK(strstr(lmngr_last_error(), limit) && strstr(lmngr_last_error(), "ulimit -l") && mocks[0].calls == 0);
    }
    OK(lmngr_tune(pool, 64 * KIB, 32, 4 * KIB));
    OK(lmngr_init(pool));
    CHECK(query(pool).pinned_bytes == 8 * MIB && lmi_budget_used() == 8 * MIB);
    OK(lmngr_destroy(pool));
    CHECK(lmi_budget_used() == 0);
    for (size_t i = 0; i < LMI_COUNT(mocks); i++)
        mock_end(&mocks[i]);
}

Test(limits, pools_share_one_budget_and_stop_growing_at_it)
{
    setenv("LMNGR_MAX_PINNED", "128k", 1);
    struct mock mock;
    mock_start(&mock, 0, PINS);
    lmngr_pool *growing = MAKE_POOL(.list_size = 1, .max_list_size = 9), *other = MAKE_POOL(.list_size = 1);
    OK(lmngr_append_nc(growing, mock.nc));
    OK(lmngr_append_nc(other, mock.nc));
    lmngr_block *first = take(growing), *second = take(growing), *third;
    FAILS(LMNGR_ERR_EXHAUSTED, lmngr_alloc(growing, &third), "LMNGR_MAX_PINNED allows 131072");
    FAILS(LMNGR_ERR_EXHAUSTED, lmngr_init(other), "beside 131072 pinned already");
    OK(lmngr_free(second));
    OK(lmngr_trim(growing, NULL));
    OK(lmngr_init(other));
    OK(lmngr_free(first));
    OK(lmngr_destroy(growing));
    OK(lmngr_destroy(other));
    mock_end(&mock);
}

Test(limits, idle_cache_entries_give_way_to_a_pool)
{
    setenv("LMNGR_MAX_PINNED", "64k", 1);
    struct mock mock;
    mock_start(&mock, 0, PINS);
    lmngr_rcache *cache;
    lmngr_reg *reg;
    char *buffer = mmap(NULL, 100, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, mock.nc));
    OK(lmngr_rcache_get(cache, buffer, 100, LMNGR_ACCESS_READ, &reg));
    lmngr_pool *pool = MAKE_POOL(.list_size = 1);
    OK(lmngr_append_nc(pool, mock.nc));
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_init(pool));
    lmngr_rcache_put(reg);
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
    OK(lmngr_rcache_destroy(cache));
    mock_end(&mock);
}

Test(limits, a_shared_budget_is_a_part_of_the_lock_limit)
{
    bind_to_lock_limit(64 * KIB);
    lmi_budget_share(2);
    CHECK(lmi_budget_limit() == 32 * KIB);
}

Test(limits, shared_memory_needs_no_lock_limit)
{
    bind_to_lock_limit(0);
    lmngr_nc *shm;
    lmngr_pool *pool = make_pool(NULL);
    OK(lmngr_nc_create_shm(&shm));
    OK(lmngr_append_nc(pool, shm));
    OK(lmngr_init(pool));
    CHECK(query(pool).pinned_bytes == 0);
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(shm));
}

static void init_under_file_size_limit(void *unused)
{
    (void)unused;
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}) == 0);
    FAILS(LMNGR_ERR_LIMIT, lmngr_init(make_pool(NULL)), "ulimit -f");
    OK(lmngr_init(MAKE_POOL(.flags = LMNGR_POOL_PRIVATE)));
}

Test(limits, a_file_size_limit_is_an_error_and_not_a_signal)
{
    finish_child(start_child(init_under_file_size_limit, NULL));
}
