/* LMNGR_MODULES. MODULES_FOLDER has the libraries that loadable.c makes, and its name has a space. */
#include "probe.h"

static void enter_folder(void)
{
    const char *folder = getenv("MODULES_FOLDER");
    REQUIRE(folder && chdir(folder) == 0, "MODULES_FOLDER names no folder");
}

/* Twice, since a library is initialised only once. */
static void load_both(struct rank *self)
{
    for (int i = 0; i < 2; i++) {
        lmcoll_team *team = rank_join(self);
        require_note(team, "first declined in open: it was loaded", true);
        require_note(team, "second declined in open: it was loaded", true);
        MUST(lmcoll_team_destroy(team));
    }
}

static void lists_as_users_type_them(void)
{
    static const char *const lists[] = {"./first.so,./second.so",
                                        " ./first.so , ./second.so, ",
                                        "./first.so ./second.so",
                                        ":./first.so::./second.so",
                                        "./first.so;\t./second.so",
                                        "./first.so\r\n./second.so\n",
                                        "../some modules/first.so, ../some modules/second.so",
                                        "./first.so,./second.so,../some modules/first.so"};
    enter_folder();
    for (size_t i = 0; i < COUNT(lists); i++) {
        set_option("LMNGR_MODULES", lists[i]);
        job_run(&(struct job){.ranks = 2}, load_both);
    }
}

static void threads_load_a_library_once(void)
{
    enter_folder();
    set_option("LMNGR_MODULES", "./first.so,./second.so");
    job_run(&(struct job){.ranks = 4, .threads = true}, load_both);
}

static void with_bad_entries(struct rank *self)
{
    static const struct {
        const char *list, *words;
    } lists[] = {{"./absent.so", "rank 1: LMNGR_MODULES: cannot load \"./absent.so\""},
                 {"./first.so ./absent.so", "cannot load \"./absent.so\""},
                 {"../some modules/absent.so", "No such file"},
                 {"second.so", "write ./second.so"},
                 {"/dev/null", "cannot load \"/dev/null\""},
                 {"./empty.so", "it defines no lmcoll_module_init"},
                 {"./failing.so", "a cable is loose"},
                 {"./failing.so", "a cable is loose"}};
    for (size_t i = 0; i < COUNT(lists); i++) {
        set_option("LMNGR_MODULES", self->rank == 1 ? lists[i].list : NULL);
        MUST_FAIL(lmcoll_team_create(&self->params, &(lmcoll_team *){NULL}), LMNGR_ERR_ARG, lists[i].words);
    }
    set_option("LMNGR_MODULES", " , ");
    MUST(lmcoll_team_destroy(rank_join(self)));
}

static void a_bad_entry_fails_the_team_on_all_ranks(void)
{
    enter_folder();
    probe_job((struct job){.ranks = 3}, with_bad_entries);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(lists_as_users_type_them), CASE(threads_load_a_library_once),
                                             CASE(a_bad_entry_fails_the_team_on_all_ranks)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
