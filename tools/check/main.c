#include "tools/check/check.h"
#include <dlfcn.h>
#include <getopt.h>
#include <sched.h>

enum { EXIT_USAGE = 2 };

struct side ours, host;
int rank = -1, ranks, nodes;
bool is_crowded;
MPI_Comm leaders;

static const char usage[] =
    "Usage: mpirun ... lmngr-check [-m BYTES] [-t SECONDS]\n"
    "\n"
    "Checks every RDMA rail between the nodes and every collective, and times lmngr beside the host MPI. It ends\n"
    "with what failed, the remedy, and the LMNGR_FORWARD rule that suits the machine. Start it as you would a job.\n"
    "\n"
    "  -m, --largest BYTES    the longest message, from 8 to 16M (2M)\n"
    "  -t, --timeout SECONDS  the time after which any one step counts as hung (60)\n"
    "  -h, --help             this text\n"
    "  -V, --version          lmngr's release\n";

static size_t read_number(lmngr_status (*parse)(const char *, const char *, size_t *), const char *option, size_t least,
                          size_t most)
{
    size_t value;
    if (parse(optarg, option, &value) != LMNGR_OK)
        fprintf(stderr, "lmngr-check: %s\n", lmngr_last_error());
    else if (value < least || value > most)
        fprintf(stderr, "lmngr-check: %s is %s; give from %zu to %zu\n", option, optarg, least, most);
    else
        return value;
    exit(EXIT_USAGE);
}

static void read_options(int argc, char **argv, size_t *largest, size_t *limit_ms)
{
    static const struct option options[] = {{"largest", required_argument, NULL, 'm'},
                                            {"timeout", required_argument, NULL, 't'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'V'},
                                            {0}};
    int letter;
    while ((letter = getopt_long(argc, argv, "m:t:hV", options, NULL)) == 'm' || letter == 't') {
        if (letter == 'm')
            *largest = read_number(lmi_parse_size, "--largest", 8, 16 << 20);
        else
            *limit_ms = 1000 * read_number(lmi_parse_count, "--timeout", 1, 86400);
    }
    if (letter == 'h' || letter == 'V') {
        fputs(letter == 'h' ? usage : "lmngr-check " LMNGR_RELEASE "\n", stdout);
        exit(EXIT_SUCCESS);
    }
    if (letter != -1 || optind < argc) {
        fputs(usage, stderr);
        exit(EXIT_USAGE);
    }
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes + 1);
    if (!memory) {
        fprintf(stderr, "lmngr-check: rank %d has no memory for %zu bytes; lower --largest\n", rank, bytes);
        _Exit(EXIT_FAILURE);
    }
    return memory;
}

/* The drop-in takes the PMPI_ names too, so only the host library's own handle leads past it. */
static bool find_functions(void)
{
    Dl_info info;
    bool is_shared = dladdr(dlsym(RTLD_DEFAULT, "PMPI_Get_library_version"), &info);
    void *library = is_shared ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return false;
#define FIND(name)                                                                                                     \
    ours.name = MPI_##name;                                                                                            \
    host.name = (__typeof__(host.name))dlsym(library, "PMPI_" #name);
    CHECK_FUNCTIONS(FIND)
    return true;
}

/* Whether a machine's ranks outnumber the processors that they may use, or this rank's own are all another's too. */
static bool lacks_cores(MPI_Comm machine)
{
    enum { MOST_CPUS = 8192 };
    int size, sharers[MOST_CPUS], cpus = 0;
    cpu_set_t own[MOST_CPUS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof own, own) != 0)
        memset(own, 0xff, sizeof own);
    for (size_t cpu = 0; cpu < MOST_CPUS; cpu++)
        sharers[cpu] = CPU_ISSET_S(cpu, sizeof own, own) != 0;
    MPI_Comm_size(machine, &size);
    host.Allreduce(MPI_IN_PLACE, sharers, MOST_CPUS, MPI_INT, MPI_SUM, machine);
    double share = 0;
    for (size_t cpu = 0; cpu < MOST_CPUS; cpu++) {
        cpus += sharers[cpu] > 0;
        share += CPU_ISSET_S(cpu, sizeof own, own) ? 1.0 / sharers[cpu] : 0;
    }
    return size > cpus || share < 0.51;
}

/* As lmngr sees them: LMNGR_NODE_ID may split a machine. */
static void find_nodes(void)
{
    MPI_Comm machine, node;
    unsigned colour = 0;
    int local_rank;
    for (const char *letter = lmi_option_text(LMI_OPT_NODE_ID); *letter; letter++)
        colour = colour * 131 + (unsigned char)*letter;
    host.Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine);
    host.Comm_split(machine, (int)(colour & INT32_MAX), rank, &node);
    MPI_Comm_rank(node, &local_rank);
    host.Comm_split(MPI_COMM_WORLD, local_rank == 0 ? 0 : MPI_UNDEFINED, rank, &leaders);
    host.Allreduce(&(int){local_rank == 0}, &nodes, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    int crowded = lacks_cores(machine);
    host.Allreduce(MPI_IN_PLACE, &crowded, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    is_crowded = crowded;
    host.Comm_free(&node);
    host.Comm_free(&machine);
}

static bool check(size_t largest)
{
    if (ranks < 2) {
        failed("start it as you would a job, with the launcher of the MPI that it was built for: mpirun -np 2 "
               "lmngr-check",
               "the job has only one rank");
        return false;
    }
    if (!find_functions()) {
        failed("build lmngr against an MPI that has a shared library", "the host MPI's library was not found");
        return false;
    }
    step("check the host MPI by itself, since lmngr has no part in this", "counting the nodes through the host MPI");
    find_nodes();
    if (rank == 0)
        printf("lmngr-check %s: %d ranks on %d node%s%s\n", LMNGR_RELEASE, ranks, nodes, nodes == 1 ? "" : "s",
               is_crowded ? "; ranks outnumber cores" : "");
    check_network();
    return check_collectives(largest);
}

int main(int argc, char **argv)
{
    size_t largest = 2 << 20, limit_ms = 60000;
    char seconds[32];
    read_options(argc, argv, &largest, &limit_ms);
    setvbuf(stdout, NULL, _IOLBF, 0);
    setenv("LMNGR_FORWARD", "none", 1);
    /* lmngr should give up before the watchdog does, as it can say whom it waited for. */
    snprintf(seconds, sizeof seconds, "%.1f", (double)limit_ms / 2000);
    setenv("LMNGR_TIMEOUT", seconds, 0);
    step("start lmngr-check on every rank, and check that a plain MPI program starts", "MPI_Init");
    start_watchdog(limit_ms);
    MPI_Init(&argc, &argv);
    int own_rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    __atomic_store_n(&rank, own_rank, __ATOMIC_RELAXED); /* the watchdog reads it */
    bool timed_everything = check(largest);
    step("see the failures above, or else check the host MPI by itself", "MPI_Finalize");
    MPI_Finalize();
    return conclude(timed_everything);
}
