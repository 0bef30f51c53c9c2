/* Choosing a provider and an interface, and leaving the process as it was. */
#include "tests/coll/harness/cases.h"
#include "tests/coll/harness/usage.h"

#include <dlfcn.h>
#include <signal.h>

static void run_on_two_nodes(rank_body *body)
{
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, body);
}

static bool is_libfabric_loaded(void)
{
    return dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL;
}

static void join_by_the_hosts_messages(struct rank *self)
{
    lmcoll_team *team = NULL;
    MUST(lmcoll_team_create(&self->params, &team));
    run_each(team, self->rank, self->size, 100, 1);
    MUST(lmcoll_team_destroy(team));
    REQUIRE(!is_libfabric_loaded(), "libfabric was loaded");
}

static void libfabric_is_not_loaded_where_another_transport_serves(void)
{
    set_option("LMNGR_TRANSPORTS", NULL);
    set_option("LMNGR_OFI_INTERFACE", NULL);
    run_on_two_nodes(join_by_the_hosts_messages);
    job_run(&(struct job){.ranks = 2}, join_by_the_hosts_messages);
}

static void ignore(int signal)
{
    (void)signal;
}

static void join_twice(struct rank *self)
{
    static struct sigaction before[NSIG];
    signal(SIGINT, ignore);
    for (int number = 1; number < SIGRTMIN; number++)
        sigaction(number, NULL, &before[number]);
    MUST(lmcoll_team_destroy(rank_join(self)));
    REQUIRE(is_libfabric_loaded(), "libfabric was not loaded");
    for (int number = 1; number < SIGRTMIN; number++) {
        struct sigaction now = before[number];
        sigaction(number, NULL, &now);
        REQUIRE(now.sa_handler == before[number].sa_handler, "the handler of signal %d changed", number);
    }
    struct usage usage = usage_now();
    run_mix(self, rank_join(self), 4, 300000);
    usage_require_released(&usage);
}

static void signal_handlers_threads_and_descriptors_are_left_as_they_were(void)
{
    run_on_two_nodes(join_twice);
}

static void require_refusal(struct rank *self, lmngr_status status, const char *words)
{
    lmcoll_team *team = NULL;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), status, words);
}

static void try_options(struct rank *self)
{
    static const char *const typed[][2] = {{"TCP", " lo "}, {"tcp;ofi_rxm", "eth9, lo"}, {"'tcp'", "\"lo\"\r"}};
    for (size_t i = 0; i < COUNT(typed); i++) {
        set_option("LMNGR_OFI_PROVIDER", typed[i][0]);
        set_option("LMNGR_OFI_INTERFACE", typed[i][1]);
        lmcoll_team *team = rank_join(self);
        require_note(team, "ofi: provider tcp", true);
        require_note(team, "interface lo (127.0.0.1)", true);
        MUST(lmcoll_team_destroy(team));
    }
    set_option("LMNGR_OFI_INTERFACE", self->rank == 1 ? "eth9" : "lo");
    require_refusal(self, LMNGR_ERR_ARG, "rank 1: LMNGR_OFI_INTERFACE is \"eth9\", but libfabric has here only: ");
    REQUIRE(strstr(lmngr_last_error(), " lo"), "%s", lmngr_last_error());

    set_option("LMNGR_OFI_INTERFACE", "lo");
    set_option("LMNGR_OFI_PROVIDER", "tpc");
    require_refusal(self, LMNGR_ERR_ARG, "LMNGR_OFI_PROVIDER is \"tpc\", but libfabric has here only: ");
    REQUIRE(strstr(lmngr_last_error(), " tcp"), "%s", lmngr_last_error());

    set_option("LMNGR_OFI_PROVIDER", self->rank == 1 ? "udp" : "tcp");
    require_refusal(self, LMNGR_ERR_UNSUPPORTED, "but rank 1 has udp");
}

static void options_are_read_as_typed_and_wrong_ones_are_explained(void)
{
    run_on_two_nodes(try_options);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(libfabric_is_not_loaded_where_another_transport_serves),
                                             CASE(signal_handlers_threads_and_descriptors_are_left_as_they_were),
                                             CASE(options_are_read_as_typed_and_wrong_ones_are_explained)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
