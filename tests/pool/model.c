/* Random calls on pools of random shapes, against a model of who holds what. */
#include "tests/pool/support.h"

enum { MOST = 300, CONTEXTS = 4, STEPS = 1500, SEEDS = 40 };

struct loan {
    lmngr_block *block;
    size_t step;
    unsigned char fill;
};

struct model {
    uint64_t seed;
    lmngr_pool *pool;
    size_t step, block_size, cap, lent, peak;
    struct loan loans[MOST];
    struct mock mocks[CONTEXTS];
    bool member[CONTEXTS];
    size_t removed_at[CONTEXTS];
};

static void lend_some(struct model *model)
{
    size_t count = draw(&model->seed, 4) ? 1 : 1 + draw(&model->seed, model->cap);
    lmngr_block *blocks[MOST];
    lmngr_status status = count == 1 ? lmngr_alloc(model->pool, blocks) : lmngr_alloc_bulk(model->pool, blocks, count);
    GIVES(model->lent + count <= model->cap ? LMNGR_OK : LMNGR_ERR_EXHAUSTED, status);
    for (size_t i = 0; status == LMNGR_OK && i < count; i++) {
        CHECK(lmngr_block_at(model->pool, lmngr_block_addr(blocks[i])) == blocks[i]);
        struct loan loan = {blocks[i], model->step, (unsigned char)(1 + draw(&model->seed, 255))};
        memset(lmngr_block_addr(loan.block), loan.fill, model->block_size);
        model->loans[model->lent++] = loan;
    }
    model->peak = lmi_max(model->peak, model->lent);
}

static void give_back(struct model *model, size_t count)
{
    for (; count > 0 && model->lent > 0; count--) {
        struct loan *loan = &model->loans[draw(&model->seed, model->lent)];
        const unsigned char *bytes = lmngr_block_addr(loan->block);
        CHECK(bytes[0] == loan->fill && bytes[model->block_size - 1] == loan->fill);
        for (size_t i = 0; i < CONTEXTS; i++)
            CHECK(mock_covers(&model->mocks[i], loan->block) == model->member[i]);
        size_t more_owners = draw(&model->seed, 3);
        OK(lmngr_block_retain(loan->block, more_owners));
        OK(lmngr_free_bulk((lmngr_block *[]){loan->block, loan->block}, more_owners));
        CHECK(lmngr_block_by_index(model->pool, lmngr_block_index(loan->block)) == loan->block);
        OK(lmngr_free(loan->block));
        *loan = model->loans[--model->lent];
    }
}

static void toggle_context(struct model *model)
{
    size_t i = draw(&model->seed, CONTEXTS);
    OK((model->member[i] ? lmngr_remove_nc : lmngr_append_nc)(model->pool, model->mocks[i].nc));
    if (model->member[i])
        model->removed_at[i] = model->step;
    model->member[i] = !model->member[i];
}

/* A removed context is registered exactly while an older loan is out. */
static void check_removed_contexts(const struct model *model)
{
    size_t oldest = SIZE_MAX;
    for (size_t i = 0; i < model->lent; i++)
        oldest = lmi_min(oldest, model->loans[i].step);
    for (size_t i = 0; i < CONTEXTS; i++)
        CHECK(model->member[i] || (model->mocks[i].live > 0) == (oldest < model->removed_at[i]));
}

static void start_model(struct model *model)
{
    uint64_t *seed = &model->seed;
    model->block_size = 1 + draw(seed, 1500);
    model->cap = 1 + draw(seed, MOST);
    model->pool =
        MAKE_POOL(.block_size = model->block_size, .alignment = (size_t)8 << draw(seed, 6),
                  .list_size = 1 + draw(seed, model->cap), .max_list_size = model->cap, .grow_by = draw(seed, 40));
    for (size_t i = 0; i < CONTEXTS; i++)
        mock_start(&model->mocks[i], i ? model->block_size + draw(seed, 40000) : 0, 0);
}

Test(model, random_calls_agree_with_it)
{
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        struct model model = {.seed = seed};
        start_model(&model);
        for (model.step = 1; model.step <= STEPS; model.step++) {
            size_t choice = draw(&model.seed, 100);
            if (choice < 45)
                lend_some(&model);
            else if (choice < 88)
                give_back(&model, choice < 80 ? 1 : draw(&model.seed, MOST));
            else if (choice < 94)
                toggle_context(&model);
            else if (choice < 98)
                OK(lmngr_trim(model.pool, NULL));
            else
                CHECK(query(model.pool).lent == model.lent && query(model.pool).peak == model.peak);
            check_removed_contexts(&model);
        }
        give_back(&model, MOST);
        OK(lmngr_destroy(model.pool));
        for (size_t i = 0; i < CONTEXTS; i++)
            mock_end(&model.mocks[i]);
    }
}
