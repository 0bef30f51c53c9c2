#include "cases.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { SKIPPED = 77 };

static int run_case(const struct test_case *test)
{
    fflush(NULL);
    double start = seconds_now();
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        test->run();
        exit(0);
    }
    int status = -1;
    REQUIRE(pid > 0 && waitpid(pid, &status, 0) == pid, "cannot run %s", test->name);
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    printf("%-7s %s (%.1f s)\n",
           code == 0         ? "ok"
           : code == SKIPPED ? "skipped"
                             : "FAILED",
           test->name, seconds_now() - start);
    return code;
}

int run_cases(int argc, char **argv, const struct test_case *cases, size_t count)
{
    setenv("LMNGR_TRANSPORTS", "shm,p2p", 0);
    /* Ranks are siblings, which Yama keeps from single copy unless they allow it. */
    setenv("LMNGR_ALLOW_PTRACE", "1", 0);
    size_t passed = 0, skipped = 0, failed = 0;
    for (const struct test_case *test = cases; test < cases + count; test++) {
        bool chosen = argc == 1;
        for (int i = 1; i < argc; i++)
            chosen |= strstr(test->name, argv[i]) != NULL;
        if (!chosen)
            continue;
        int code = run_case(test);
        (*(code == 0 ? &passed : code == SKIPPED ? &skipped : &failed))++;
    }
    return failed || passed + skipped == 0 ? 1 : skipped ? SKIPPED : 0;
}

void skip_case(const char *reason)
{
    printf("skipping: %s\n", reason);
    exit(SKIPPED);
}

void set_option(const char *name, const char *value)
{
    REQUIRE((value ? setenv(name, value, 1) : unsetenv(name)) == 0, "cannot set %s", name);
}

void require_note(lmcoll_team *team, const char *words, bool present)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE((strstr(info.notes, words) != NULL) == present, "the notes %s \"%s\": %s", present ? "lack" : "have", words,
            info.notes);
}

void run_each(lmcoll_team *team, int rank, int size, size_t len, int passes)
{
    for (int collective = 0; collective < COLLECTIVES; collective++) {
        struct shape shape = shape_of_bytes((lmcoll_collective)collective, size, len);
        shape.root = collective % size;
        trial_run(team, &shape, rank, passes);
    }
}

void run_on_layouts(struct job job, rank_body *body)
{
    static const char *const nodes[] = {NULL, "2,1", "1"};
    for (size_t i = 0; i < COUNT(nodes); i++, job.seed++) {
        job.layout.nodes = nodes[i];
        job.limit_s = job.limit_s ? job.limit_s : 60;
        job_run(&job, body);
    }
}

struct posted post_trial(lmcoll_team *team, struct rank *self, lmcoll_collective collective, size_t len)
{
    const struct shape shape = shape_of_bytes(collective, self->size, len);
    struct posted posted = {trial_create(&shape, self->rank, self->seed, NULL), NULL};
    trial_fill(posted.trial);
    MUST(lmcoll_post(team, &posted.trial->args, &posted.request));
    return posted;
}

void finish_trial(struct posted posted)
{
    trial_check(posted.trial, lmcoll_request_wait(posted.request));
    MUST(lmcoll_request_free(posted.request));
    trial_destroy(posted.trial);
}

void await_count(atomic_int *counter, int count)
{
    while (*counter < count)
        usleep(200);
}

void run_mix(struct rank *self, lmcoll_team *team, size_t rounds, size_t most_bytes)
{
    struct mix mix;
    mix_open(&mix, self, team, most_bytes, false);
    for (size_t round = 0; round < rounds; round++)
        mix_round(&mix);
    mix_close(&mix);
}
