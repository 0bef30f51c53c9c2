/* Everything runs over a module that has only messages. */
#include "probe.h"

static void with_the_mix(struct rank *self)
{
    struct probe *network = probe_create("network", 1, MESSAGES), *node = probe_create("node", 1, MESSAGES);
    network->module.short_len = self->job->seed * 333;
    network->carriers = 2;
    node->module.flags = LMCOLL_MODULE_WITHIN_NODE;
    MUST(lmcoll_module_register(&network->module));
    if (self->job->seed % 2)
        MUST(lmcoll_module_register(&node->module));
    self->params.p2p = NULL;
    lmcoll_team *team = rank_join(self);
    require_transports(team, self->job->arg);
    run_mix(self, team, 48, 300000);
    REQUIRE(network->sends + node->sends > 0, "no probe was used");
}

static void between_nodes(void)
{
    probe_job((struct job){.ranks = 5, .layout.nodes = "1", .seed = 0, .arg = "network"}, with_the_mix);
}

static void beside_shared_memory(void)
{
    probe_job(
        (struct job){
            .ranks = 6, .layout = {.nodes = "3,1,2", .order = ORDER_SHUFFLED}, .seed = 2, .arg = "shm,network"},
        with_the_mix);
}

static void in_place_of_shared_memory(void)
{
    set_option("LMNGR_TRANSPORTS", "p2p");
    probe_job((struct job){.ranks = 4, .seed = 1, .arg = "node"}, with_the_mix);
    probe_job((struct job){.ranks = 5, .layout.nodes = "3,2", .seed = 3, .arg = "node,network"}, with_the_mix);
}

static void add_aligned(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)arg;
    REQUIRE(((uintptr_t)left | (uintptr_t)right) % sizeof(double) == 0, "an operand is not aligned");
    for (size_t i = 0; i < count; i++)
        ((double *)out)[i] = ((const double *)left)[i] + ((const double *)right)[i];
}

static void with_odd_messages(struct rank *self)
{
    probe_register("network", 50, MESSAGES);
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *team = rank_join(self);
    char odd[101] = {(char)self->rank}, theirs[sizeof odd];
    lmcoll_request *requests[2];
    MUST(lmcoll_post_send(team, odd, sizeof odd, !self->rank, 7, &requests[0]));
    MUST(lmcoll_post_recv(team, theirs, sizeof theirs, LMCOLL_ANY_RANK, 7, &requests[1]));
    for (int i = 0; i < 2; i++) {
        MUST(lmcoll_request_wait(requests[i]));
        MUST(lmcoll_request_free(requests[i]));
    }
    REQUIRE(theirs[0] == !self->rank, "a tagged message is wrong");

    MUST(lmcoll_bcast(team, odd, sizeof odd, 0));
    double values[100] = {[99] = 1};
    const lmcoll_user_op op = {sizeof op, add_aligned, NULL, sizeof(double), LMCOLL_OP_COMMUTATIVE};
    const lmcoll_args args = {.struct_size = sizeof args,
                              .collective = LMCOLL_ALLREDUCE,
                              .send = LMCOLL_IN_PLACE,
                              .recv = values,
                              .count = COUNT(values),
                              .user_op = &op};
    MUST(lmcoll_run(team, &args));
    REQUIRE(values[99] == 2, "the sum is %g", values[99]);
    MUST(lmcoll_team_destroy(team));
}

static void tagged_messages_arrive_and_operands_are_aligned(void)
{
    probe_job((struct job){.ranks = 2, .layout.nodes = "1"}, with_odd_messages);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(between_nodes), CASE(beside_shared_memory),
                                             CASE(in_place_of_shared_memory),
                                             CASE(tagged_messages_arrive_and_operands_are_aligned)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
