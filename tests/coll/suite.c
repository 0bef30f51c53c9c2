/* All collectives against scalar code, on any layout and over whatever LMNGR_TRANSPORTS allows. */
#include "harness/algorithms.h"
#include "harness/ladder.h"
#include "harness/soak.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "usage: coll-suite [OPTION]...\n"
    "  --ranks N[-M]      one job of each size (default 4)\n"
    "  --nodes LIST       ranks on each node, such as 3,1,2, repeated as needed (default one node)\n"
    "  --order WORD       block, cyclic or shuffled\n"
    "  --bind WORD        none, packed, scattered or mixed, on a synthetic machine\n"
    "  --machine WORD     that machine: small (16 cores), chiplets (2 x 8 caches of 8) or mesh (2 caches of 56)\n"
    "  --ladder           first run each collective on both sides of every length at which its method may change\n"
    "  --seed N, --rounds N (default 100), --bytes N (the largest buffer; default 2500000)\n"
    "  --threads          ranks are threads\n"
    "  --synchronous      every p2p send waits for its receive\n"
    "  --delays           ranks and p2p requests are late at seeded points\n"
    "  --heap             no buffer comes from a shared allocator\n"
    "  --algorithms       jobs that between them force every algorithm\n"
    "  --sweep N          N jobs, from the seed on, that draw their own size, layout and options\n"
    "  --soak SECONDS     last so long too, stop and resume ranks, and require flat memory and descriptors\n"
    "  --verbose          rank 0 prints the team's notes\n";

static struct {
    size_t rounds, bytes, sweep, seconds;
    int fewest, most;
    bool heap, algorithms, ladder, soak, verbose;
} plan = {.rounds = 100, .bytes = 2500000, .fewest = 4, .most = 4};

static const char *const orders[] = {"block", "cyclic", "shuffled", NULL};
static const char *const bindings[] = {"none", "packed", "scattered", "mixed", NULL};
static const char *const machines[] = {"small", "chiplets", "mesh", NULL};

static void run_rank(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    if (plan.verbose && self->rank == 0)
        printf("%d nodes, %d levels, transports %s\n%s", info.nodes, info.levels, info.transports, info.notes);
    if (plan.ladder)
        ladder_run(self, team, plan.bytes);
    struct mix mix;
    mix_open(&mix, self, team, plan.bytes, !plan.heap);
    if (plan.soak)
        soak_run(&mix, plan.rounds, plan.seconds);
    for (size_t round = 0; round < plan.rounds && !plan.soak; round++)
        mix_round(&mix);
    mix_close(&mix);
}

/* Prints the command that repeats the job. */
static void run(const struct job *job)
{
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "LMNGR_", strlen("LMNGR_")) == 0)
            printf("%s ", *variable);
    printf(
        "coll-suite --ranks %d%s%s --order %s --bind %s --machine %s --seed %llu --rounds %zu --bytes %zu%s%s%s%s%s\n",
        job->ranks, job->layout.nodes ? " --nodes " : "", job->layout.nodes ? job->layout.nodes : "",
        orders[job->layout.order], bindings[job->layout.binding], machines[job->machine], (unsigned long long)job->seed,
        plan.rounds, plan.bytes, job->threads ? " --threads" : "", job->synchronous ? " --synchronous" : "",
        job->delays ? " --delays" : "", plan.heap ? " --heap" : "", plan.ladder ? " --ladder" : "");
    job_run(job, run_rank);
}

static void draw_options(uint64_t *seed)
{
    static const struct {
        const char *name, *values[6];
    } options[] = {{"LMNGR_SHM_COPY", {"staged", "single", "single"}},
                   {"LMNGR_RADIX", {"2", "3", "5", "64"}},
                   {"LMNGR_REPRODUCIBLE", {"1"}},
                   {"LMNGR_CHECK", {"1"}},
                   {"LMNGR_SIMD", {"none"}},
                   {"LMNGR_WAIT", {"sleep", "yield"}},
                   {"LMNGR_BLOCK_SIZE", {"1000", "12345", "1m"}},
                   {"LMNGR_LIST_SIZE", {"1", "3"}}};
    for (size_t i = 0; i < COUNT(options); i++) {
        const char *value = PICK(seed, options[i].values);
        if (value)
            setenv(options[i].name, value, 1);
        else
            unsetenv(options[i].name);
    }
    if (one_in(seed, 3))
        force_algorithms(0, seed);
    else
        unsetenv("LMNGR_ALGORITHM");
}

static void sweep(struct job job)
{
    static const char *const nodes[] = {NULL, NULL, NULL, "1", "2", "3", "3,1,2", "1,4", "17,2", "20,18"};
    learn_algorithms();
    for (size_t left = plan.sweep; left > 0; left--, job.seed++) {
        uint64_t seed = ~job.seed;
        job.ranks = plan.fewest + (int)draw(&seed, (size_t)plan.most - (size_t)plan.fewest + 1);
        job.layout.nodes = PICK(&seed, nodes);
        job.layout.order = (enum order)draw(&seed, ORDER_SHUFFLED + 1);
        job.layout.binding = one_in(&seed, 2) ? BIND_NONE : (enum binding)draw(&seed, BIND_MIXED + 1);
        if (job.ranks > 16)
            job.machine = (enum machine)draw(&seed, MACHINE_MESH + 1);
        job.synchronous = one_in(&seed, 2);
        job.delays = one_in(&seed, 3);
        draw_options(&seed);
        run(&job);
    }
}

static int find_word(const char *const *words, const char *word)
{
    for (int i = 0; words[i]; i++)
        if (strcmp(words[i], word) == 0)
            return i;
    fail_at(__FILE__, __LINE__, "\"%s\" is unknown\n%s", word, usage);
}

static void read_value(int letter, char *text, struct job *job)
{
    char *rest;
    size_t number = strtoull(text, &rest, 10);
    switch (letter) {
    case 'n':
        plan.fewest = (int)number;
        plan.most = *rest == '-' ? (int)strtol(rest + 1, NULL, 10) : plan.fewest;
        break;
    case 'N':
        job->layout.nodes = text;
        break;
    case 'o':
        job->layout.order = (enum order)find_word(orders, text);
        break;
    case 'b':
        job->layout.binding = (enum binding)find_word(bindings, text);
        break;
    case 'm':
        job->machine = (enum machine)find_word(machines, text);
        break;
    case 's':
        job->seed = number;
        break;
    case 'k':
        plan.soak = true;
        plan.seconds = number;
        job->limit_s = (unsigned)number + JOB_LIMIT_S;
        job->watch = soak_interrupt;
        break;
    default:
        *(letter == 'r' ? &plan.rounds : letter == 'B' ? &plan.bytes : &plan.sweep) = number;
    }
}

static void read_option(int letter, struct job *job)
{
    REQUIRE(letter != '?', "%s", usage);
    if (optarg)
        read_value(letter, optarg, job);
    job->threads |= letter == 't';
    job->synchronous |= letter == 'y';
    job->delays |= letter == 'd';
    plan.heap |= letter == 'h';
    plan.algorithms |= letter == 'a';
    plan.ladder |= letter == 'l';
    plan.verbose |= letter == 'v';
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"ranks", 1, 0, 'n'},       {"nodes", 1, 0, 'N'},   {"order", 1, 0, 'o'},
        {"bind", 1, 0, 'b'},        {"seed", 1, 0, 's'},    {"rounds", 1, 0, 'r'},
        {"bytes", 1, 0, 'B'},       {"sweep", 1, 0, 'w'},   {"threads", 0, 0, 't'},
        {"delays", 0, 0, 'd'},      {"heap", 0, 0, 'h'},    {"algorithms", 0, 0, 'a'},
        {"synchronous", 0, 0, 'y'}, {"verbose", 0, 0, 'v'}, {"soak", 1, 0, 'k'},
        {"machine", 1, 0, 'm'},     {"ladder", 0, 0, 'l'},  {0, 0, 0, 0}};
    struct job job = {.seed = 1};
    for (int letter; (letter = getopt_long(argc, argv, "", options, NULL)) != -1;)
        read_option(letter, &job);
    REQUIRE(optind == argc && plan.fewest <= plan.most, "%s", usage);
    if (plan.sweep) {
        sweep(job);
        return 0;
    }
    size_t turns = plan.algorithms ? learn_algorithms() : 1;
    for (job.ranks = plan.fewest; job.ranks <= plan.most; job.ranks++) {
        for (size_t turn = 0; turn < turns; turn++, job.seed++) {
            if (plan.algorithms)
                force_algorithms(turn, NULL);
            run(&job);
        }
    }
    return 0;
}
