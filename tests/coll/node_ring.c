/* Allgathers and reduce-scatters round the ring of nodes, where nodes differ in size and ranks are in any order. */
#include "harness/cases.h"
#include "harness/usage.h"

static const lmcoll_collective collectives[] = {LMCOLL_ALLGATHER, LMCOLL_ALLGATHERV, LMCOLL_REDUCE_SCATTER,
                                                LMCOLL_REDUCE_SCATTER_BLOCK};

static void force_node_ring(void)
{
    set_option("LMNGR_ALGORITHM",
               "allgather:node_ring,allgatherv:node_ring,reduce_scatter:node_ring,reduce_scatter_block:node_ring");
}

/* The v forms have empty, short and long blocks. Operations that do not commute must take another algorithm. */
static void run_drawn(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    uint64_t seed = self->job->seed;
    for (size_t i = 0; i < 12 * COUNT(collectives); i++) {
        const struct shape shape = shape_draw(collectives[i % COUNT(collectives)], self->size, 600 * KIB, &seed);
        trial_run(team, &shape, self->rank, 1);
    }
    MUST(lmcoll_team_destroy(team));
}

static void run_on_uneven_nodes(struct job job)
{
    static const struct {
        int ranks;
        struct layout layout;
    } teams[] = {{3, {"2,1", ORDER_CYCLIC, BIND_NONE}},
                 {9, {"3", ORDER_CYCLIC, BIND_NONE}},
                 {11, {"5,1,3,2", ORDER_SHUFFLED, BIND_SCATTERED}},
                 {23, {"2,18,3", ORDER_SHUFFLED, BIND_NONE}}};
    force_node_ring();
    for (size_t i = 0; i < COUNT(teams); i++, job.seed++) {
        job.ranks = teams[i].ranks;
        job.layout = teams[i].layout;
        job_run(&job, run_drawn);
    }
}

static void any_blocks_are_right_on_uneven_nodes(void)
{
    run_on_uneven_nodes((struct job){.seed = 10, .delays = true});
}

static void scarce_staging_and_synchronous_sends_do_not_deadlock(void)
{
    set_option("LMNGR_SHM_COPY", "staged");
    set_option("LMNGR_LIST_SIZE", "1");
    set_option("LMNGR_BLOCK_SIZE", "1000");
    run_on_uneven_nodes((struct job){.seed = 20, .synchronous = true});
}

static void run_long(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < 2 * COUNT(collectives); i++) {
        struct shape shape = shape_of_bytes(collectives[i / 2], self->size, *(const size_t *)self->job->arg);
        shape.in_place = i % 2;
        trial_run(team, &shape, self->rank, 1);
    }
    MUST(lmcoll_team_destroy(team));
}

static void blocks_of_several_windows_are_right(void)
{
    force_node_ring();
    job_run(&(struct job){.ranks = 6, .layout = {"3,1,2", ORDER_SHUFFLED, BIND_NONE}, .arg = &(size_t){2 * MIB + 5}},
            run_long);
}

static void a_large_job_is_right_by_default(void)
{
    job_run(&(struct job){.ranks = 22, .layout = {"4,1,3,3", ORDER_CYCLIC, BIND_NONE}, .arg = &(size_t){270000}},
            run_long);
}

/* A context keeps no scratch of more than 16 MiB, so the heap is read while the call runs. Windows take 12.5 MiB,
 * beside the network's packets, where whole blocks would take 50. */
static void watch_heap(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    /* This makes the links and their buffers, and takes no scratch. */
    const struct shape warm_up = shape_of_bytes(LMCOLL_ALLGATHER, self->size, MIB);
    trial_run(team, &warm_up, self->rank, 1);
    const struct shape shape = shape_of_bytes(LMCOLL_REDUCE_SCATTER_BLOCK, self->size, 2 * MIB);
    struct trial *trial = trial_create(&shape, self->rank, 1, NULL);
    trial_fill(trial);
    size_t before = usage_now().heap;
    lmcoll_request *request;
    MUST(lmcoll_post(team, &trial->args, &request));
    lmngr_status status = lmcoll_request_test(request);
    size_t during = usage_now().heap;
    REQUIRE(during <= before + 24 * MIB, "scratch takes %zu KiB", (during - before) / KIB);
    trial_check(trial, status == LMNGR_PENDING ? lmcoll_request_wait(request) : status);
    MUST(lmcoll_request_free(request));
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(team));
}

static void a_lone_rank_sums_for_a_large_node_in_bounded_scratch(void)
{
    force_node_ring();
    job_run(&(struct job){.ranks = 9, .layout.nodes = "8,1"}, watch_heap);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(any_blocks_are_right_on_uneven_nodes), CASE(scarce_staging_and_synchronous_sends_do_not_deadlock),
        CASE(blocks_of_several_windows_are_right), CASE(a_large_job_is_right_by_default),
        CASE(a_lone_rank_sums_for_a_large_node_in_bounded_scratch)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
