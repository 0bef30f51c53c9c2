#include "hosts/mpi/report.h"

#include "lmngr/core/options.h"
#include <ctype.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const dropin_collective_names[DROPIN_COLLECTIVES] = {
    [LMCOLL_BARRIER] = "barrier",
    [LMCOLL_BCAST] = "bcast",
    [LMCOLL_REDUCE] = "reduce",
    [LMCOLL_ALLREDUCE] = "allreduce",
    [LMCOLL_GATHER] = "gather",
    [LMCOLL_GATHERV] = "gatherv",
    [LMCOLL_SCATTER] = "scatter",
    [LMCOLL_SCATTERV] = "scatterv",
    [LMCOLL_ALLGATHER] = "allgather",
    [LMCOLL_ALLGATHERV] = "allgatherv",
    [LMCOLL_ALLTOALL] = "alltoall",
    [LMCOLL_ALLTOALLV] = "alltoallv",
    [LMCOLL_REDUCE_SCATTER] = "reduce_scatter",
    [LMCOLL_REDUCE_SCATTER_BLOCK] = "reduce_scatter_block",
    [LMCOLL_SCAN] = "scan",
    [LMCOLL_EXSCAN] = "exscan",
};

static const char *const reasons[] = {
    [DROPIN_NO_WORLD] = "MPI Sessions, or outside MPI_Init and MPI_Finalize",
    [DROPIN_START_FAILED] = "lmngr could not start",
    [DROPIN_GPU] = "buffers may be in GPU memory",
    [DROPIN_INTERCOMM] = "intercommunicator",
    [DROPIN_SESSION] = "communicator from MPI Sessions",
    [DROPIN_SPAWNED] = "communicator with spawned or connected ranks",
    [DROPIN_NO_TEAM] = "the communicator's team could not be made",
    [DROPIN_BEING_FREED] = "the communicator is being freed",
    [DROPIN_NULL_COMM] = "MPI_COMM_NULL",
    [DROPIN_UNDEFINED_REDUCTION] = "the standard does not define the operation for the datatype",
    [DROPIN_NON_BLOCKING] = "non-blocking collective",
    [DROPIN_PERSISTENT] = "persistent collective",
    [DROPIN_NEIGHBOURHOOD] = "neighbourhood collective",
    [DROPIN_TYPE_PER_RANK] = "a datatype for each rank",
};

struct tally {
    const char *name;
    enum dropin_reason reason;
    uint64_t calls;
};

static struct {
    pthread_once_t once;
    bool wanted;
    pthread_mutex_t lock; /* guards the rest */
    bool chosen, prints;
    char notes[4 * LMI_ERROR_BYTES];
    size_t tally_count;
    struct tally tallies[512]; /* more than there are pairs of a function and a reason that it can have */
} report = {.once = PTHREAD_ONCE_INIT, .lock = PTHREAD_MUTEX_INITIALIZER};

static _Atomic uint64_t forwarded;

static void read_option(void)
{
    size_t wanted = 0;
    if (lmi_option(LMI_OPT_REPORT, &wanted) != LMNGR_OK)
        lmi_warn("%s", lmngr_last_error());
    report.wanted = wanted;
}

static bool is_wanted(void)
{
    pthread_once(&report.once, read_option);
    return report.wanted;
}

uint64_t lmi_mpi_forwarded(void)
{
    return forwarded;
}

void dropin_report_forwarded(const char *name, enum dropin_reason reason)
{
    atomic_fetch_add_explicit(&forwarded, 1, memory_order_relaxed);
    if (!is_wanted())
        return;
    pthread_mutex_lock(&report.lock);
    struct tally *tally = report.tallies, *end = tally + report.tally_count;
    while (tally < end && (tally->name != name || tally->reason != reason))
        tally++;
    if (tally == end)
        report.tallies[report.tally_count++] = (struct tally){name, reason, 0};
    tally->calls++;
    pthread_mutex_unlock(&report.lock);
}

void dropin_report_note(const char *note)
{
    pthread_mutex_lock(&report.lock);
    size_t used = strlen(report.notes);
    if (!strstr(report.notes, note))
        snprintf(report.notes + used, sizeof report.notes - used, "%s\n", note);
    pthread_mutex_unlock(&report.lock);
}

void dropin_report_choose(bool prints, bool sure)
{
    pthread_mutex_lock(&report.lock);
    if (sure || !report.chosen)
        report.prints = prints;
    report.chosen = true;
    pthread_mutex_unlock(&report.lock);
}

static void write_lines(FILE *out, const char *text)
{
    while (*text) {
        size_t len = strcspn(text, "\n");
        if (len > 0)
            fprintf(out, "lmngr: %.*s\n", (int)len, text);
        text += len + (text[len] == '\n');
    }
}

static void write_team(FILE *out, lmcoll_team *world)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    if (!world || lmcoll_team_query(world, &info) != LMNGR_OK)
        return;
    fprintf(out, "lmngr: %d rank%s on %d node%s, transports: %s\n", info.size, info.size == 1 ? "" : "s", info.nodes,
            info.nodes == 1 ? "" : "s", *info.transports ? info.transports : "none needed");
    write_lines(out, info.notes);
}

static void write_calls(FILE *out, const uint64_t handled[DROPIN_COLLECTIVES])
{
    uint64_t all_handled = 0;
    for (size_t i = 0; handled && i < DROPIN_COLLECTIVES; i++) {
        if (handled[i] > 0)
            fprintf(out, "lmngr: %s: %" PRIu64 " handled\n", dropin_collective_names[i], handled[i]);
        all_handled += handled[i];
    }
    for (const struct tally *tally = report.tallies; tally < report.tallies + report.tally_count; tally++)
        fprintf(out, "lmngr: %c%s: %" PRIu64 " forwarded (%s)\n", tolower(tally->name[0]), tally->name + 1,
                tally->calls, reasons[tally->reason]);
    fprintf(out, "lmngr: handled %" PRIu64 ", forwarded %" PRIu64 "\n", all_handled, lmi_mpi_forwarded());
}

void dropin_report_print(lmcoll_team *world, const uint64_t handled[DROPIN_COLLECTIVES])
{
    pthread_mutex_lock(&report.lock);
    if (report.prints && is_wanted()) {
        /* One write, so that other ranks' output does not cut into it. */
        char *text = NULL;
        size_t len = 0;
        FILE *memory = open_memstream(&text, &len), *out = memory ? memory : stderr;
        write_team(out, world);
        write_lines(out, report.notes);
        write_calls(out, handled);
        if (memory && fclose(memory) == 0)
            fwrite(text, 1, len, stderr);
        free(text);
    }
    report.prints = false;
    pthread_mutex_unlock(&report.lock);
}
