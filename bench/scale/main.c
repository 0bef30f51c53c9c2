/* What collectives cost on more nodes than one machine can time. */
#include "measure.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: lmcoll-scale [-m BYTES] [NODES[xRANKS]]...\n"
    "Runs the library's collectives on simulated nodes (default 4 16 64 256 1024) of RANKS ranks each (default 1),\n"
    "with 8 bytes and with BYTES (default 262144). LMNGR_ALGORITHM and LMNGR_RADIX apply. The columns are:\n"
    "  steps        network messages in the longest chain of dependent ones\n"
    "  messages     most that a node sent\n"
    "  sent         most bytes that a node sent, and their ratio to the vector's\n"
    "  connections  most other nodes that a node talked to in this call\n"
    "  heap         mean KiB that a rank holds after this call and those above it, without its pool\n";

enum { MOST_RANKS = 65536, SHORT_BYTES = 8 };

struct shape {
    int nodes, per_node;
    size_t long_bytes;
};

static void print_row(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    static const char *const names[] = {"barrier", "bcast", "reduce", "allreduce"};
    const struct shape *shape = self->arg;
    struct sim_counts counts = measure(self, collective, len);
    if (self->rank == 0)
        printf("%6d %6d  %-10s %9zu %6zu %9zu %10zu %6.2f %12zu %8.1f\n", shape->nodes, self->size, names[collective],
               len, counts.steps, counts.messages, counts.bytes, len ? (double)counts.bytes / (double)len : 0.0,
               counts.connections, (double)counts.heap / 1024);
}

static void print_rows(const struct sim_rank *self)
{
    print_row(self, LMCOLL_BARRIER, 0);
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_ALLREDUCE; collective++)
        print_row(self, collective, SHORT_BYTES);
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_ALLREDUCE; collective++)
        print_row(self, collective, ((const struct shape *)self->arg)->long_bytes);
}

static _Noreturn void refuse(const char *text, const char *wanted)
{
    fprintf(stderr, "lmcoll-scale: \"%s\" is not %s\n%s", text, wanted, usage);
    exit(2);
}

static struct shape read_shape(const char *text, size_t long_bytes)
{
    char *rest;
    long nodes = strtol(text, &rest, 10), per_node = *rest == 'x' ? strtol(rest + 1, &rest, 10) : 1;
    if (*rest || nodes < 1 || per_node < 1 || nodes > MOST_RANKS / per_node)
        refuse(text, "a shape of 1 to 65536 ranks, such as 64 or 16x4");
    return (struct shape){(int)nodes, (int)per_node, long_bytes};
}

static size_t read_bytes(const char *text)
{
    char *rest;
    long bytes = strtol(text, &rest, 10);
    if (*rest || bytes <= 0 || bytes % 4 != 0)
        refuse(text, "a positive multiple of 4");
    return (size_t)bytes;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"help", no_argument, NULL, 'h'}, {0}};
    static char *defaults[] = {"4", "16", "64", "256", "1024", NULL};
    size_t long_bytes = 262144;
    for (int letter; (letter = getopt_long(argc, argv, "hm:", options, NULL)) != -1;) {
        if (letter != 'm') {
            fputs(usage, letter == 'h' ? stdout : stderr);
            return letter == 'h' ? 0 : 2;
        }
        long_bytes = read_bytes(optarg);
    }
    char **shapes = optind < argc ? argv + optind : defaults;
    for (char **text = shapes; *text; text++)
        read_shape(*text, long_bytes);
    printf(" nodes  ranks  collective     bytes  steps  messages       sent  ratio  connections     heap\n");
    for (char **text = shapes; *text; text++) {
        struct shape shape = read_shape(*text, long_bytes);
        sim_run(shape.nodes, shape.per_node, print_rows, &shape);
    }
    return 0;
}
