#include "tests/pool/verbs.h"

#include <stdio.h>

enum { ALL = LMNGR_MAX_CONTEXTS };

TestSuite(verbs, .init = open_devices, .fini = close_devices, .timeout = 280);

Test(verbs, writes_between_blocks_pass_through_each_of_32_domains)
{
    lmngr_verbs_params split = {sizeof split, LMNGR_VERBS_RELAXED_ORDERING, 2 * BLOCK_BYTES};
    lmngr_pool *pool = MAKE_POOL(.block_size = BLOCK_BYTES, .list_size = 5, .max_list_size = 8);
    lmngr_nc *ncs[ALL];
    lmngr_block *blocks[8];
    /* Half are appended before init, and half after; then the pool grows. */
    for (size_t i = 0; i < ALL; i++) {
        OK(lmngr_append_nc(pool, ncs[i] = new_domain(i, i % 3 ? NULL : &split)));
        if (i == ALL / 2)
            OK(lmngr_init(pool));
    }
    OK(lmngr_alloc_bulk(pool, blocks, 8));
    for (size_t i = 0; i < ALL; i++) {
        lmngr_block *source = blocks[i % 8], *target = blocks[(i + 3) % 8];
        lmngr_nc *in = ncs[(i + 1) % ALL];
        const struct ibv_mr *mr = lmngr_block_handle(source, ncs[i]);
        CHECK(mr->pd == lmngr_nc_pd(ncs[i]) && (i % 3 || mr->length <= split.max_reg_bytes));
        memset(lmngr_block_addr(source), (int)i + 1, BLOCK_BYTES);
        CHECK(write_block(source, ncs[i], in, describe(target, in)) == IBV_WC_SUCCESS);
        CHECK(memcmp(lmngr_block_addr(source), lmngr_block_addr(target), BLOCK_BYTES) == 0);
    }
    CHECK(query(pool).pinned_bytes == ALL * 8 * BLOCK_BYTES);
    OK(lmngr_free_bulk(blocks, 8));
    OK(lmngr_destroy(pool));
    for (size_t i = 0; i < ALL; i++)
        free_domain(ncs[i]);
}

Test(verbs, a_key_grants_only_the_pools_rights_and_lasts_until_its_block_returns)
{
    lmngr_pool *open = MAKE_POOL(.block_size = BLOCK_BYTES, .list_size = 1, .access = LMNGR_ACCESS_REMOTE_WRITE);
    lmngr_pool *closed = MAKE_POOL(.block_size = BLOCK_BYTES, .list_size = 2, .access = LMNGR_ACCESS_READ);
    lmngr_nc *out = devices[0], *in = devices[1];
    OK(lmngr_append_nc(closed, out));
    OK(lmngr_append_nc(closed, in));
    OK(lmngr_append_nc(open, in));
    lmngr_block *source = take(closed), *guarded = take(closed), *target = take(open);
    memset(lmngr_block_addr(source), 1, BLOCK_BYTES);
    CHECK(write_block(source, out, in, describe(guarded, in)) == IBV_WC_REM_ACCESS_ERR);
    CHECK(describe(guarded, in).access == 0 && *(char *)lmngr_block_addr(guarded) == 0);

    lmngr_block_desc old = describe(target, in);
    OK(lmngr_remove_nc(open, in));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_block_keys(target, in, NULL, NULL));
    CHECK(write_block(source, out, in, old) == IBV_WC_SUCCESS);
    OK(lmngr_free(target));
    CHECK(write_block(source, out, in, old) == IBV_WC_REM_ACCESS_ERR);
    OK(lmngr_append_nc(open, in));
    CHECK(describe(target = take(open), in).generation > old.generation);
    OK(lmngr_free_bulk((lmngr_block *[]){source, guarded, target}, 3));
    OK(lmngr_destroy(open));
    OK(lmngr_destroy(closed));
}

Test(verbs, the_budget_and_the_kernel_agree_on_the_lock_limit)
{
    static const size_t limits[] = {0, 64 * KIB, 8 * MIB};
    lmngr_pool *pool = MAKE_POOL(.list_size = 32);
    lmngr_nc *ncs[5];
    for (size_t i = 0; i < 5; i++)
        OK(lmngr_append_nc(pool, ncs[i] = new_domain(i, NULL)));
    for (size_t i = 0; i < LMI_COUNT(limits); i++) {
        char words[64];
        snprintf(words, sizeof words, "is %zu bytes; raise it with `ulimit -l`", limits[i]);
        bind_to_lock_limit(limits[i]);
        FAILS(LMNGR_ERR_LIMIT, lmngr_init(pool), words);
        CHECK(strstr(lmngr_last_error(), "10485760 bytes"));
    }
    OK(lmngr_remove_nc(pool, ncs[4]));

    /* A pin that the budget cannot see makes the kernel refuse the last domain. */
    static char foreign[100];
    struct ibv_mr *mr = ibv_reg_mr(lmngr_nc_pd(ncs[4]), foreign, sizeof foreign, 0);
    CHECK(mr);
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "RLIMIT_MEMLOCK) is 8388608");
    CHECK(ibv_dereg_mr(mr) == 0);
    OK(lmngr_init(pool));
    CHECK(!ibv_reg_mr(lmngr_nc_pd(ncs[4]), foreign, sizeof foreign, 0));
    FAILS(LMNGR_ERR_LIMIT, lmngr_append_nc(pool, ncs[4]), "10485760 bytes");
    OK(lmngr_destroy(pool));
    for (size_t i = 0; i < 5; i++)
        free_domain(ncs[i]);
}
