/* What collectives cost on more nodes than one machine can time. */
#include "listing.h"

#include "bcol/algorithms/table.h"
#include "net/verbs/bounds.h"
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: lmcoll-scale [--run] [-m BYTES] [NODES[xRANKS]]...\n"
    "Counts what the 16 collectives need of the network on NODES nodes of RANKS ranks (default 1024x128), with\n"
    "vectors or blocks of 8 bytes and of BYTES (default 262144). It builds the library's schedules for each rank of\n"
    "two nodes, the root's and the next, and lists their rounds without moving data.\n"
    "With --run, all ranks (at most 4096) also run each call whose buffers fit in 1 GiB, on a simulated network.\n"
    "It then fails unless the results are right and the two nodes' traffic is as listed.\n"
    "LMNGR_ALGORITHM and LMNGR_RADIX apply. Each row is for a job that makes only that call. The columns are:\n"
    "  steps   most rounds in which a rank uses the network\n"
    "  chain   with --run: network messages in the longest chain, each sent after its node got the one before\n"
    "  peers   most ranks of other nodes that a rank talks to\n"
    "  sent    bytes that the root's node sends\n"
    "  QPs     queue pairs on a node's adapter\n"
    "  host    pairs of a node's rank and a peer that get no queue pair, and use the host's network\n"
    "  pinned  MiB that a node pins at rest; long messages add their own buffers\n";

enum {
    MOST_RANKS = 1 << 20,
    MOST_RUN_RANKS = 4096,
    MOST_BYTES = 1 << 26,
    MOST_RUN_BYTES = 1 << 30,
    SHORT_BYTES = 8,
    ROWS = 2 * LMCOLL_EXSCAN + 1,
    /* The imagined machine. */
    DEVICE_QPS = 131072,
    RING_NEIGHBOURS = 2 /* which a node's first rank watches */
};

struct row {
    lmcoll_collective collective;
    size_t len, chain;
    bool was_run;
    struct listed *listed; /* for the ranks of the listed nodes */
};

struct table {
    int nodes, per_node, first_listed, listed_ranks;
    struct row *rows;
};

static void list_rows(const struct table *table)
{
    for (int i = 0; i < table->listed_ranks; i++) {
        const struct sim_rank self = listing_open(table->nodes, table->per_node, table->first_listed + i);
        for (struct row *row = table->rows; row < table->rows + ROWS; row++)
            row->listed[i] = list_call(&self, row->collective, row->len);
        listing_close(&self);
    }
}

static bool fits(const struct sim_rank *self, const struct row *row)
{
    size_t total = 0;
    for (struct sim_rank other = {.size = self->size, .per_node = self->per_node}; other.rank < other.size;
         other.rank++) {
        const struct measured_call call = measure_describe(&other, row->collective, row->len);
        total += call.send_len + call.recv_len;
    }
    return total <= MOST_RUN_BYTES;
}

static void require_as_listed(int rank, const struct row *row, struct sim_traffic run, struct sim_traffic listed)
{
    /* What a leader relays in a gather depends on what it has received, which a listing only imagines. */
    bool knows_bytes = row->collective != LMCOLL_GATHER || run.bytes == 0;
    if (run.peers == listed.peers && run.messages == listed.messages && (run.bytes == listed.bytes || !knows_bytes))
        return;
    fprintf(stderr,
            "lmcoll-scale: in a %s of %zu bytes, rank %d had %zu peers and sent %zu messages of %zu bytes in all, "
            "but its listing has %zu, %zu and %zu\n",
            bcol_collective_names[row->collective], row->len, rank, run.peers, run.messages, run.bytes, listed.peers,
            listed.messages, listed.bytes);
    exit(1);
}

static void run_rows(const struct sim_rank *self)
{
    const struct table *table = self->arg;
    int index = self->rank - table->first_listed;
    for (struct row *row = table->rows; row < table->rows + ROWS; row++) {
        if (!(row->was_run = fits(self, row)))
            continue;
        const struct sim_counts counts = measure(self, row->collective, row->len);
        row->chain = counts.steps;
        if (index >= 0 && index < table->listed_ranks)
            require_as_listed(self->rank, row, counts.own, row->listed[index].traffic);
    }
}

struct needs {
    size_t steps, peers, sent, qps, over_host, pinned;
};

static struct needs needs_of_node(const struct table *table, const struct listed *ranks)
{
    struct needs needs = {0};
    for (int rank = 0; rank < table->per_node; rank++) {
        size_t peers = ranks[rank].traffic.peers;
        size_t wanted =
            lmi_min(peers + (rank == 0 ? RING_NEIGHBOURS : 0), (size_t)(table->nodes - 1) * (size_t)table->per_node);
        size_t connected =
            lmi_min(wanted, verbs_max_peers(verbs_node_qps(DEVICE_QPS, VERBS_NODE_QPS), 1, table->per_node, rank));
        needs.steps = lmi_max(needs.steps, ranks[rank].steps);
        needs.peers = lmi_max(needs.peers, peers);
        needs.sent += ranks[rank].traffic.bytes;
        needs.qps += connected;
        needs.over_host += wanted - connected;
        needs.pinned += wanted ? verbs_pinned_bytes(1, connected) : 0;
    }
    return needs;
}

static void print_row(const struct table *table, const struct row *row)
{
    const struct needs roots = needs_of_node(table, row->listed),
                       next = needs_of_node(table, row->listed + table->listed_ranks - table->per_node);
    char chain[24] = "-";
    if (row->was_run)
        snprintf(chain, sizeof chain, "%zu", row->chain);
    printf("%-20s %8zu %7zu %6s %7zu %14zu %6zu %9zu %7.1f\n", bcol_collective_names[row->collective], row->len,
           lmi_max(roots.steps, next.steps), chain, lmi_max(roots.peers, next.peers), roots.sent,
           lmi_max(roots.qps, next.qps), lmi_max(roots.over_host, next.over_host),
           (double)lmi_max(roots.pinned, next.pinned) / (1 << 20));
}

static void print_table(const struct table *table, bool runs)
{
    printf("%d nodes of %d ranks\n"
           "Listed:  the real schedules of ranks %d to %d, with no data moved. The first of them is the root.\n"
           "Run:     %s\n"
           "Derived: QPs, host and pinned, from the listed peers by the verbs driver's bounds, for one adapter with\n"
           "         one port and %d queue pairs. Each is the larger of the listed nodes'.\n"
           "collective              bytes   steps  chain   peers           sent    QPs      host  pinned\n",
           table->nodes, table->per_node, table->first_listed, table->first_listed + table->listed_ranks - 1,
           runs ? "the rows with a chain, on all ranks. Results were right, and traffic as listed." : "nothing.",
           DEVICE_QPS);
    for (const struct row *row = table->rows; row < table->rows + ROWS; row++)
        print_row(table, row);
}

static void report(struct table table, size_t long_bytes, bool runs)
{
    struct row rows[ROWS];
    table.rows = rows;
    table.first_listed = measure_root(table.nodes * table.per_node, table.per_node);
    table.listed_ranks = (table.nodes > 1 ? 2 : 1) * table.per_node;
    struct listed *listed = calloc(ROWS * (size_t)table.listed_ranks, sizeof *listed);
    if (!listed) {
        fputs("lmcoll-scale: no memory for the table; ask for fewer ranks\n", stderr);
        exit(1);
    }
    for (int i = 0; i < ROWS; i++)
        rows[i] = (struct row){.collective = (lmcoll_collective)((i + 1) / 2),
                               .len = i % 2 ? SHORT_BYTES : long_bytes,
                               .listed = listed + (size_t)i * (size_t)table.listed_ranks};
    rows[LMCOLL_BARRIER].len = 0;
    list_rows(&table);
    if (runs)
        sim_run(table.nodes, table.per_node, run_rows, &table);
    print_table(&table, runs);
    free(listed);
}

static _Noreturn void refuse(const char *text, const char *wanted)
{
    fprintf(stderr, "lmcoll-scale: \"%s\" is not %s\n%s", text, wanted, usage);
    exit(2);
}

static struct table read_shape(const char *text, bool runs)
{
    char *rest;
    long nodes = strtol(text, &rest, 10), per_node = *rest == 'x' ? strtol(rest + 1, &rest, 10) : 1;
    if (*rest || nodes < 1 || per_node < 1 || nodes > MOST_RANKS / per_node)
        refuse(text, "a shape of 1 to 1048576 ranks, such as 64 or 16x4");
    if (runs && nodes * per_node > MOST_RUN_RANKS)
        refuse(text, "a shape of at most 4096 ranks, which --run needs");
    return (struct table){.nodes = (int)nodes, .per_node = (int)per_node};
}

static size_t read_bytes(const char *text)
{
    char *rest;
    long bytes = strtol(text, &rest, 10);
    if (*rest || bytes <= 0 || bytes > MOST_BYTES || bytes % SHORT_BYTES != 0)
        refuse(text, "a multiple of 8 from 8 to 67108864");
    return (size_t)bytes;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"help", no_argument, NULL, 'h'}, {"run", no_argument, NULL, 'r'}, {0}};
    static char *defaults[] = {"1024x128", NULL};
    size_t long_bytes = 262144;
    bool runs = false;
    for (int letter; (letter = getopt_long(argc, argv, "hm:", options, NULL)) != -1;) {
        if (letter == 'm') {
            long_bytes = read_bytes(optarg);
        } else if (letter == 'r') {
            runs = true;
        } else {
            fputs(usage, letter == 'h' ? stdout : stderr);
            return letter == 'h' ? 0 : 2;
        }
    }
    char **shapes = optind < argc ? argv + optind : defaults;
    for (char **text = shapes; *text; text++)
        read_shape(*text, runs);
    for (char **text = shapes; *text; text++) {
        if (text != shapes)
            putchar('\n');
        report(read_shape(*text, runs), long_bytes, runs);
    }
    return 0;
}
