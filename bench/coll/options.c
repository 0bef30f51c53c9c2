#include "bench.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: mpirun -np N lmcoll-bench COMMAND [FLAG...]\n"
    "Times lmngr's collectives and the host MPI's in the same run.\n"
    "\n"
    "Commands, of which all but the last five can be joined by commas:\n"
    "  barrier bcast reduce allreduce gather gatherv scatter scatterv allgather allgatherv\n"
    "  alltoall alltoallv reduce_scatter reduce_scatter_block scan exscan\n"
    "  all          each of those in turn\n"
    "  alltoallw\n"
    "  neighbor_allgather neighbor_allgatherv neighbor_alltoall neighbor_alltoallv neighbor_alltoallw\n"
    "  neighbor     each of those five\n"
    "  nonblocking  all 22, started and awaited; or name one, such as iallreduce\n"
    "  persistent   all 22, as persistent requests; or name one, such as allreduce_persistent\n"
    "  floor        barrier and 8-byte allreduce beside a bare exchange of flags between 2 ranks\n"
    "  native       an 8-byte allreduce through <lmngr/coll.h>: blocking, non-blocking and persistent\n"
    "  derive       making a subteam, one allreduce and destroying it, beside the host's MPI_Comm_dup\n"
    "  halo         tagged messages to and from all neighbours, beside the host's MPI_Isend and MPI_Irecv\n"
    "  in_flight    one tagged message with 1,000 in flight and with 100,000\n"
    "\n"
    "Flags:\n"
    "  -m, --message-size [MIN:]MAX  bytes in one rank's block; k and M are powers of 1024 (default 1:1M)\n"
    "      --factor N                ratio of one size to the last (default 2)\n"
    "  -i, --iterations N            timed calls at each size (default 9000, fewer above 4 KiB)\n"
    "  -x, --warmup N                untimed calls before those (default a third as many)\n"
    "  -f, --full                    also show the fastest and slowest rank, and the iterations\n"
    "  -c, --validation              check a result after every batch, not only the last, and show it\n"
    "      --overlap                 also measure how much of a call hides behind a computation\n"
    "  -t, --num-test-calls N        with --overlap, calls of MPI_Test during the computation (default 0)\n"
    "      --dimensions N            of the neighbours' periodic grid, from 1 to 4 (default 1)\n"
    "      --csv                     print comma-separated values\n"
    "      --alloc-mem               take the buffers from MPI_Alloc_mem\n"
    "  -h, --help                    print this\n"
    "  -v, --version                 print the version\n";

enum { FLAG_FACTOR = UCHAR_MAX + 1, FLAG_CSV, FLAG_ALLOC_MEM, FLAG_OVERLAP, FLAG_DIMENSIONS };

static const struct option long_flags[] = {
    {"message-size", required_argument, NULL, 'm'},
    {"factor", required_argument, NULL, FLAG_FACTOR},
    {"iterations", required_argument, NULL, 'i'},
    {"warmup", required_argument, NULL, 'x'},
    {"full", no_argument, NULL, 'f'},
    {"validation", no_argument, NULL, 'c'},
    {"csv", no_argument, NULL, FLAG_CSV},
    {"alloc-mem", no_argument, NULL, FLAG_ALLOC_MEM},
    {"overlap", no_argument, NULL, FLAG_OVERLAP},
    {"num-test-calls", required_argument, NULL, 't'},
    {"dimensions", required_argument, NULL, FLAG_DIMENSIONS},
    {0},
};

bool answer_help(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "-h") == 0 || strcmp(argv[i], "--help") == 0)
            return fputs(usage, stdout) >= 0;
        if (strcmp(argv[i], "-v") == 0 || strcmp(argv[i], "--version") == 0)
            return puts("lmcoll-bench " LMNGR_RELEASE) >= 0;
    }
    return false;
}

/* Moves *text past a number and returns it, or returns -1 if there is none that fits an int. */
static long take_number(const char **text)
{
    if (!isdigit((unsigned char)**text))
        return -1;
    char *end;
    long value = strtol(*text, &end, 10);
    int unit = tolower((unsigned char)*end);
    int shift = unit == 'k' ? 10 : unit == 'm' ? 20 : unit == 'g' ? 30 : 0;
    *text = end + (shift != 0);
    return value <= INT_MAX >> shift ? value << shift : -1;
}

static long parse_count(const char *flag, const char *text, long least)
{
    const char *rest = text;
    long value = take_number(&rest);
    if (value < least || *rest)
        quit(EXIT_USAGE, "%s takes a whole number from %ld to %d, not '%s'", flag, least, INT_MAX, text);
    return value;
}

static void parse_sizes(const char *text, struct options *options)
{
    const char *rest = text;
    long min = 1, max = *rest == ':' ? min : take_number(&rest);
    if (*rest == ':') {
        min = max;
        max = *++rest ? take_number(&rest) : (long)options->max_bytes;
    }
    if (min < 1 || max < min || *rest)
        quit(EXIT_USAGE, "-m takes [MIN:]MAX with 1 <= MIN <= MAX < 2G, such as 8:64k, not '%s'", text);
    options->min_bytes = (size_t)min;
    options->max_bytes = (size_t)max;
}

static const char *set_of(enum collective collective, enum form form)
{
    if (form != BLOCKING)
        return form == NONBLOCKING ? "nonblocking" : "persistent";
    return collective <= EXSCAN ? "all" : collective >= NEIGHBOR_ALLGATHER ? "neighbor" : "alltoallw";
}

static void choose(const char *word, struct options *options)
{
    bool found = false;
    for (enum form form = 0; form < FORM_COUNT; form++)
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (!strcmp(word, collective_name(collective, form)) || !strcmp(word, set_of(collective, form)))
                options->chosen[form][collective] = found = true;
    if (!found)
        quit(EXIT_USAGE, "there is no command '%s'; --help lists them", word);
}

static void parse_command(char *words, struct options *options)
{
    static const char *const names[] = {[COMMAND_FLOOR] = "floor",
                                        [COMMAND_NATIVE] = "native",
                                        [COMMAND_DERIVE] = "derive",
                                        [COMMAND_HALO] = "halo",
                                        [COMMAND_IN_FLIGHT] = "in_flight"};
    options->command = COMMAND_IN_FLIGHT;
    while (options->command != COMMAND_COMPARE && strcmp(words, names[options->command]) != 0)
        options->command--;
    while (words && options->command == COMMAND_COMPARE)
        choose(strsep(&words, ","), options);
    if (options->overlap &&
        (options->command != COMMAND_COMPARE || memchr(options->chosen[BLOCKING], true, COLLECTIVE_COUNT)))
        quit(EXIT_USAGE, "--overlap is for non-blocking and persistent collectives, such as iallreduce");
    if (options->test_calls > 0 && !options->overlap)
        quit(EXIT_USAGE, "-t needs --overlap");
}

static void apply_flag(int flag, const char *word, struct options *options)
{
    switch (flag) {
    case 'm':
        parse_sizes(optarg, options);
        break;
    case FLAG_FACTOR:
        options->factor = (size_t)parse_count("--factor", optarg, 2);
        break;
    case 'i':
        options->iterations = parse_count("-i", optarg, 1);
        break;
    case 'x':
        options->warmup = parse_count("-x", optarg, 0);
        break;
    case 'f':
        options->full = true;
        break;
    case 'c':
        options->validate = true;
        break;
    case FLAG_CSV:
        options->csv = true;
        break;
    case FLAG_ALLOC_MEM:
        options->alloc_mem = true;
        break;
    case FLAG_OVERLAP:
        options->overlap = true;
        break;
    case 't':
        options->test_calls = parse_count("-t", optarg, 0);
        break;
    case FLAG_DIMENSIONS:
        options->dimensions = parse_count("--dimensions", optarg, 1);
        if (options->dimensions > MOST_DIMENSIONS)
            quit(EXIT_USAGE, "--dimensions takes at most %d, not '%s'", MOST_DIMENSIONS, optarg);
        break;
    case ':':
        quit(EXIT_USAGE, "%s needs a value; see --help", word);
    default:
        if (optopt > 0 && strncmp(word, "--", 2) != 0)
            quit(EXIT_USAGE, "there is no flag '-%c'; --help lists them", optopt);
        quit(EXIT_USAGE, "there is no flag '%s'; --help lists them", word);
    }
}

struct options parse_options(int argc, char **argv)
{
    struct options options = {
        .min_bytes = 1, .max_bytes = 1 << 20, .factor = 2, .iterations = -1, .warmup = -1, .dimensions = 1};
    for (int flag; (flag = getopt_long(argc, argv, ":m:i:x:t:fc", long_flags, NULL)) != -1;)
        apply_flag(flag, argv[optind - 1], &options);
    if (optind != argc - 1)
        quit(EXIT_USAGE, "give one command, such as allreduce or all; --help lists them");
    parse_command(argv[optind], &options);
    return options;
}
