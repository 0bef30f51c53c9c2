/* Which modules are accepted, and which of them a team uses. */
#include "probe.h"

#include <stddef.h>

#define REFUSED(change, status, words)                                                                                 \
    do {                                                                                                               \
        lmcoll_module module = *good;                                                                                  \
        change;                                                                                                        \
        MUST_FAIL(lmcoll_module_register(&module), status, words);                                                     \
    } while (0)

static void bad_modules_are_refused(void)
{
    const lmcoll_module *good = &probe_create("good", 1, MESSAGES | OPERATIONS)->module;
    MUST_FAIL(lmcoll_module_register(NULL), LMNGR_ERR_ARG, "NULL");
    static const char *const bad_names[] = {NULL, "", "two words", "a,b", "a-b", "sixteen_letters_"};
    for (size_t i = 0; i < COUNT(bad_names); i++)
        REFUSED(module.name = bad_names[i], LMNGR_ERR_ARG, "letters, digits and underscores");
    REFUSED(module.version = 0, LMNGR_ERR_ARG, "LMCOLL_MODULE_VERSION");
    REFUSED(module.version++, LMNGR_ERR_UNSUPPORTED, "upgrade lmngr");
    REFUSED(module.struct_size = 0, LMNGR_ERR_ARG, "sizeof(lmcoll_module)");
    REFUSED(module.flags = 64, LMNGR_ERR_ARG, "unknown flags");
    REFUSED(module.short_len = 1025, LMNGR_ERR_ARG, "short_len");
    REFUSED(module.address_len = SIZE_MAX, LMNGR_ERR_ARG, "address_len");
    MUST(lmcoll_module_register(good));
}

static void missing_callbacks_are_named(void)
{
    const lmcoll_module *good = &probe_create("good", 1, MESSAGES | OPERATIONS)->module;
#define LACKING(callback) REFUSED(module.callback = NULL, LMNGR_ERR_ARG, "good lacks " #callback ",")
    LACKING(open);
    LACKING(close);
    LACKING(port_open);
    LACKING(port_close);
    LACKING(link_open);
    LACKING(link_close);
    LACKING(send);
    LACKING(peek);
    LACKING(release);
    LACKING(group_close);
    MUST_FAIL(lmcoll_module_register(&probe_create("idle", 1, 0)->module), LMNGR_ERR_ARG, "send or group_open");
}

/* Each is allocated at its own size, so that a sanitizer sees a read beyond it. */
static void structs_of_other_sizes(void)
{
    const lmcoll_module *good = &probe_create("good", 1, OPERATIONS)->module;
    const size_t sizes[] = {sizeof(size_t), offsetof(lmcoll_module, open), sizeof *good - sizeof(void *)};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *shorter = memcpy(allocate(1, sizes[i]), good, sizes[i]);
        memcpy(shorter, &sizes[i], sizeof sizes[i]);
        MUST_FAIL(lmcoll_module_register(shorter), LMNGR_ERR_ARG, "sizeof(lmcoll_module)");
        free(shorter);
    }
    static struct {
        lmcoll_module module;
        size_t later;
    } longer = {.later = 1};
    longer.module = *good;
    longer.module.struct_size = sizeof longer;
    MUST_FAIL(lmcoll_module_register(&longer.module), LMNGR_ERR_UNSUPPORTED, "upgrade lmngr");
    longer.later = 0;
    MUST(lmcoll_module_register(&longer.module));
}

static const char *const names[] = {"fifteen_letters", "b", "c", "d", "e", "f", "g", "h"};

static void names_and_places_run_out(void)
{
    const lmcoll_module *good = &probe_register(names[0], 1, OPERATIONS)->module;
    MUST(lmcoll_module_register(good));
    static const char *const taken[] = {"fifteen_letters", "shm", "verbs", "p2p", "ofi"};
    for (size_t i = 0; i < COUNT(taken); i++)
        REFUSED(module.name = taken[i], LMNGR_ERR_ARG, "choose another name");
    for (size_t i = 1; i < COUNT(names); i++)
        probe_register(names[i], 1, OPERATIONS);
    REFUSED(module.name = "ninth", LMNGR_ERR_LIMIT, "one too many");
}

static void finish(struct rank *self, lmcoll_team *team, const char *transports)
{
    require_transports(team, transports);
    run_each(team, self->rank, self->size, 100, 1);
    MUST(lmcoll_team_destroy(team));
}

static void with_networks(struct rank *self)
{
    const struct probe *low = probe_register("low", 30, MESSAGES);
    finish(self, rank_join(self), "shm,p2p");
    /* Ranks register in different orders, and the name settles a tie. */
    const struct probe *tied[2];
    for (int i = 0, which = self->rank % 2; i < 2; i++, which = !which)
        tied[which] = probe_register(which ? "tied_b" : "tied_a", 50, MESSAGES);
    finish(self, rank_join(self), "shm,tied_a");
    REQUIRE(low->opens == 0 && tied[1]->opens == 0, "a module that was not needed was opened");
    REQUIRE(self->rank > 0 || tied[0]->sends > 0, "the chosen module carried nothing");
}

static void the_highest_network_is_used(void)
{
    probe_job((struct job){.ranks = 3, .layout.nodes = "2,1"}, with_networks);
}

static void with_operations(struct rank *self)
{
    struct probe *low = probe_register("low", 90, OPERATIONS), *high = probe_register("high", 110, OPERATIONS);
    high->offer.max_len = 64;
    lmcoll_team *team = rank_join(self);
    static const size_t lens[] = {64, 65, 4096, 4097};
    for (size_t i = 0; i < COUNT(lens); i++) {
        const struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, lens[i]);
        trial_run(team, &shape, self->rank, 1);
        REQUIRE(probe_tasks(high) == 1 && probe_tasks(low) == (lens[i] > 4096), "%zu bytes went to the wrong module",
                lens[i]);
    }
    finish(self, team, "shm,high,low");
}

static void the_highest_offer_that_fits_is_used(void)
{
    probe_job((struct job){.ranks = 3}, with_operations);
}

/* The network's place is kept for it, even if it offers operations too. */
static void with_too_many(struct rank *self)
{
    for (size_t i = 1; i < COUNT(names); i++)
        probe_register(names[i], 80, OPERATIONS);
    probe_register("network", 70, MESSAGES | OPERATIONS);
    lmcoll_team *team = rank_join(self);
    require_note(team, "no f: a team can use only", true);
    finish(self, team, "shm,b,c,d,e,network");
}

static void modules_beyond_a_teams_limit_are_noted(void)
{
    probe_job((struct job){.ranks = 3, .layout.nodes = "2,1"}, with_too_many);
}

enum difference { ABSENT, PRIORITY, ADDRESS_LEN, NO_MESSAGES, NO_OPERATIONS, NO_PORT_JOIN, DIFFERENCES };

static void with_a_difference(struct rank *self)
{
    enum difference difference = self->rank == 1 ? (enum difference)self->job->seed : DIFFERENCES;
    struct probe *probe =
        probe_create("probe", difference == PRIORITY ? 51 : 50,
                     (difference == NO_MESSAGES ? 0U : MESSAGES) | (difference == NO_OPERATIONS ? 0U : OPERATIONS));
    probe->module.address_len += difference == ADDRESS_LEN;
    if (difference == NO_PORT_JOIN)
        probe->module.port_join = NULL;
    if (difference != ABSENT)
        MUST(lmcoll_module_register(&probe->module));
    lmcoll_team *team = rank_join(self);
    require_note(team, "no probe: rank 1 lacks it, has another build", self->rank != 1);
    finish(self, team, "shm,p2p");
    REQUIRE(probe->opens == 0, "it was opened");
}

static void a_module_that_ranks_do_not_share_is_passed_over(void)
{
    for (uint64_t difference = 0; difference < DIFFERENCES; difference++)
        probe_job((struct job){.ranks = 3, .layout.nodes = "2,1", .seed = difference}, with_a_difference);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(bad_modules_are_refused),
                                             CASE(missing_callbacks_are_named),
                                             CASE(structs_of_other_sizes),
                                             CASE(names_and_places_run_out),
                                             CASE(the_highest_network_is_used),
                                             CASE(the_highest_offer_that_fits_is_used),
                                             CASE(modules_beyond_a_teams_limit_are_noted),
                                             CASE(a_module_that_ranks_do_not_share_is_passed_over)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
