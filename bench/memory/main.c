/* lmngr-bench: times the pool, registration and the registration cache. */
#include "bench/memory/bench.h"
#include "lmngr/core/options.h"
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USAGE_ERROR = 2 };

static const struct subcommand {
    const char *name, *meaning;
    void (*run)(const struct bench_settings *settings);
} subcommands[] = {
    {"pool", "alloc and free, beside a mutex free list, malloc and UCX", bench_pool},
    {"register", "init with slow contexts, and with each real kind of context", bench_register},
    {"cache", "the registration cache beside UCX's, and the allocator", bench_cache},
};

static void print_usage(FILE *out)
{
    fputs("Usage: lmngr-bench [OPTION]... [SUBCOMMAND]...\n\nWith no subcommand, runs them all:\n", out);
    for (size_t i = 0; i < LMI_COUNT(subcommands); i++)
        fprintf(out, "  %-17s %s\n", subcommands[i].name, subcommands[i].meaning);
    fputs("\nOptions:\n"
          "  -t, --threads N   threads in the contended cases (2)\n"
          "  -r, --rounds N    interleaved rounds, of which the median is shown (9)\n"
          "  -m, --ms N        milliseconds for each case in a round (10)\n"
          "      --csv         print comma-separated values\n"
          "  -h, --help\n"
          "  -V, --version\n",
          out);
}

static size_t read_number(const char *text, const char *what, size_t most)
{
    size_t value;
    if (lmi_parse_count(text, what, &value) != LMNGR_OK)
        bench_note("%s", lmngr_last_error());
    else if (value < 1 || value > most)
        bench_note("%s is %zu, but it must be from 1 to %zu", what, value, most);
    else
        return value;
    exit(USAGE_ERROR);
}

static struct bench_settings read_settings(int argc, char **argv)
{
    static const struct option options[] = {{"threads", required_argument, NULL, 't'},
                                            {"rounds", required_argument, NULL, 'r'},
                                            {"ms", required_argument, NULL, 'm'},
                                            {"csv", no_argument, NULL, 'c'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'V'},
                                            {0}};
    struct bench_settings settings = {.threads = 2, .rounds = 9, .round_ms = 10};
    for (int option; (option = getopt_long(argc, argv, "t:r:m:hV", options, NULL)) != -1;) {
        switch (option) {
        case 't':
            settings.threads = read_number(optarg, "--threads", 256);
            break;
        case 'r':
            settings.rounds = read_number(optarg, "--rounds", 10000);
            break;
        case 'm':
            settings.round_ms = read_number(optarg, "--ms", 60000);
            break;
        case 'c':
            settings.csv = true;
            break;
        case 'h':
            print_usage(stdout);
            exit(EXIT_SUCCESS);
        case 'V':
            printf("lmngr-bench %s\n", lmngr_version());
            exit(EXIT_SUCCESS);
        default:
            print_usage(stderr);
            exit(USAGE_ERROR);
        }
    }
    return settings;
}

static const struct subcommand *find_subcommand(const char *name)
{
    for (size_t i = 0; i < LMI_COUNT(subcommands); i++)
        if (strcmp(name, subcommands[i].name) == 0)
            return &subcommands[i];
    bench_note("there is no subcommand \"%s\"", name);
    print_usage(stderr);
    exit(USAGE_ERROR);
}

int main(int argc, char **argv)
{
    struct bench_settings settings = read_settings(argc, argv);
    for (int i = optind; i < argc; i++)
        find_subcommand(argv[i]);
    if (settings.csv)
        puts("test,threads,case,value,unit,ratio");
    else
        printf("lmngr %s: the median of %zu interleaved rounds, and its ratio to the table's first row\n",
               lmngr_version(), settings.rounds);
    for (int i = optind; i < argc; i++)
        find_subcommand(argv[i])->run(&settings);
    for (size_t i = 0; optind == argc && i < LMI_COUNT(subcommands); i++)
        subcommands[i].run(&settings);
    return fflush(stdout) == 0 && !ferror(stdout) ? EXIT_SUCCESS : EXIT_FAILURE;
}
