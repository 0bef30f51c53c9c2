/* Counting each rank's calls, and bringing the counts together. */
#include "hosts/mpi/base/host.h"
#include "hosts/mpi/report/summary.h"
#include "lmngr/core/options.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

bool dropin_report_is_on;

const char *const dropin_reason_texts[DROPIN_REASONS] = {
#define REASON(name, text) [DROPIN_##name] = (text),
#include "hosts/mpi/base/reasons.def"
#undef REASON
};

static struct {
    _Atomic int64_t internal, outcomes[DROPIN_FUNCTIONS][DROPIN_REASONS];
    struct live_cell {
        _Atomic int64_t handled, forwarded, ns;
    } cells[DROPIN_FUNCTIONS][DROPIN_SIZE_CLASSES];
} tally;

static _Alignas(LMI_CACHE_LINE) _Atomic uint64_t forwarded;

static struct {
    struct wishes {
        bool prints, saves;
    } wishes; /* rank 0's */
    char path[PATH_MAX];
    const char *front_end;
    int rank, size;
    uint64_t began;
    bool has_world, has_chosen, prints_at_exit;
    atomic_bool is_given;
    pthread_mutex_t lock; /* guards the notes and the choice */
    char notes[DROPIN_NOTES_BYTES];
} report = {.front_end = "preload", .size = 1, .lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- Counting ---- */

static void add(_Atomic int64_t *counter, int64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

uint64_t dropin_report_now(void)
{
    return lmi_now_ns() | 1;
}

void dropin_report_end(uint64_t began, int function, size_t bytes, enum dropin_reason reason)
{
    int64_t ns = (int64_t)(dropin_report_now() - began);
    int size_class = 0;
    while (bytes > dropin_class_most(size_class))
        size_class++;
    struct live_cell *cell = &tally.cells[function][size_class];
    add(&cell->ns, ns);
    add(reason == DROPIN_HANDLED ? &cell->handled : &cell->forwarded, 1);
    if (reason != DROPIN_HANDLED)
        add(&tally.outcomes[function][reason], 1);
}

void dropin_report_internal(void)
{
    add(&tally.internal, 1);
}

void dropin_report_count_forwarded(void)
{
    atomic_fetch_add_explicit(&forwarded, 1, memory_order_relaxed);
}

uint64_t lmi_mpi_forwarded(void)
{
    return forwarded;
}

void dropin_report_note(const char *note)
{
    pthread_mutex_lock(&report.lock);
    size_t used = strlen(report.notes);
    if (!strstr(report.notes, note))
        snprintf(report.notes + used, sizeof report.notes - used, "%s\n", note);
    pthread_mutex_unlock(&report.lock);
}

/* ---- Starting ---- */

static void read_wishes(void)
{
    size_t prints = 0;
    if (lmi_option(LMI_OPT_REPORT, &prints) != LMNGR_OK)
        lmi_warn("%s", lmngr_last_error());
    const char *pattern = lmi_option_text(LMI_OPT_REPORT_FILE);
    report.wishes = (struct wishes){.prints = prints, .saves = *pattern};
    if (*pattern && dropin_report_name_file(pattern, report.path) != LMNGR_OK) {
        lmi_warn("%s; the report will be printed instead", lmngr_last_error());
        report.wishes = (struct wishes){.prints = true};
    }
}

static void begin_timing(void)
{
    if (!report.began)
        report.began = lmi_now_ns();
    dropin_report_is_on = report.wishes.prints || report.wishes.saves;
}

void dropin_report_start(MPI_Comm world, const char *front_end)
{
    report.front_end = front_end;
    report.has_world = true;
    PMPI_Comm_rank(world, &report.rank);
    PMPI_Comm_size(world, &report.size);
    if (report.rank == 0)
        read_wishes();
    DROPIN_HOST(Bcast)(&report.wishes, sizeof report.wishes, MPI_BYTE, 0, world);
    if (report.wishes.saves)
        DROPIN_HOST(Bcast)(report.path, sizeof report.path, MPI_BYTE, 0, world);
    begin_timing();
}

void dropin_report_choose(bool prints)
{
    pthread_mutex_lock(&report.lock);
    if (!report.has_chosen && !report.has_world) {
        report.prints_at_exit = prints;
        read_wishes();
        begin_timing();
    }
    report.has_chosen = true;
    pthread_mutex_unlock(&report.lock);
}

/* ---- Finishing ---- */

static void take_figures(struct dropin_figures *own)
{
    own->wall_ns = (int64_t)(lmi_now_ns() - report.began);
    own->internal = tally.internal;
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        for (int reason = 0; reason < DROPIN_REASONS; reason++)
            own->outcomes[function][reason] = tally.outcomes[function][reason];
        for (int size_class = 0; size_class < DROPIN_SIZE_CLASSES; size_class++) {
            const struct live_cell *live = &tally.cells[function][size_class];
            int64_t handled = live->handled, passed_on = live->forwarded, calls = handled + passed_on;
            own->cells[function][size_class] = (struct dropin_cell){calls > 0, calls, passed_on, live->ns};
            own->outcomes[function][DROPIN_HANDLED] += handled;
            own->handled += handled;
            own->forwarded += passed_on;
        }
    }
}

/* A summary of this rank alone. It is static so that running out of memory cannot keep a rank from the reductions. */
static struct dropin_summary *summarize_own(void)
{
    static struct dropin_summary summary;
    summary.front_end = report.front_end;
    summary.rank = report.rank;
    summary.size = report.size;
    summary.ranks_covered = 1;
    take_figures(&summary.total);
    summary.least = summary.most = summary.total;
    /* MPI_Abort may come from a signal handler that interrupted a note. */
    if (pthread_mutex_trylock(&report.lock) == 0) {
        memcpy(summary.notes, report.notes, sizeof summary.notes);
        pthread_mutex_unlock(&report.lock);
    }
    return &summary;
}

static bool reduce(struct dropin_figures *figures, MPI_Op op, MPI_Comm world)
{
    return DROPIN_HOST(Reduce)(report.rank == 0 ? MPI_IN_PLACE : figures, report.rank == 0 ? figures : NULL,
                               sizeof *figures / sizeof(int64_t), MPI_INT64_T, op, 0, world) == MPI_SUCCESS;
}

static bool combine_figures(struct dropin_summary *summary, MPI_Comm world)
{
    for (int function = 0; function < DROPIN_FUNCTIONS; function++)
        for (int size_class = 0; size_class < DROPIN_SIZE_CLASSES; size_class++)
            if (summary->least.cells[function][size_class].calls == 0)
                summary->least.cells[function][size_class] = (struct dropin_cell){0, INT64_MAX, INT64_MAX, INT64_MAX};
    summary->ranks_covered = report.size;
    return reduce(&summary->least, MPI_MIN, world) && reduce(&summary->most, MPI_MAX, world) &&
           reduce(&summary->total, MPI_SUM, world);
}

/* Adds the notes of the last rank that has any, which may be about communicators that rank 0 is not in. */
static void fetch_notes(MPI_Comm world)
{
    int mine = *report.notes ? report.rank : 0, last = 0;
    DROPIN_HOST(Allreduce)(&mine, &last, 1, MPI_INT, MPI_MAX, world);
    if (last == 0)
        return;
    char notes[DROPIN_NOTES_BYTES];
    memcpy(notes, report.notes, sizeof notes);
    DROPIN_HOST(Bcast)(notes, sizeof notes, MPI_BYTE, last, world);
    for (char *rest = notes; rest;)
        dropin_report_note(strsep(&rest, "\n"));
}

/* NULL if there is no memory. */
static char *render(void (*write)(FILE *, const struct dropin_summary *), const struct dropin_summary *summary,
                    size_t *len)
{
    char *text = NULL;
    FILE *memory = open_memstream(&text, len);
    if (!memory)
        return NULL;
    write(memory, summary);
    if (fclose(memory) == 0)
        return text;
    free(text);
    return NULL;
}

static bool save(const struct dropin_summary *summary)
{
    size_t len;
    char *text = render(dropin_report_write_json, summary, &len);
    lmngr_status status = text ? dropin_report_save(report.path, text, len)
                               : LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory to write the report");
    if (status != LMNGR_OK)
        lmi_warn("%s", lmngr_last_error());
    free(text);
    return status == LMNGR_OK;
}

static void give(const struct dropin_summary *summary)
{
    bool is_saved = report.wishes.saves && save(summary);
    if (is_saved && !report.wishes.prints)
        return;
    /* One write, so that other ranks' output does not cut into it. */
    size_t len;
    char *text = render(dropin_report_write_text, summary, &len);
    if (text)
        fwrite(text, 1, len, stderr);
    else
        dropin_report_write_text(stderr, summary);
    fflush(stderr);
    free(text);
}

static bool is_due(void)
{
    return dropin_report_is_on && !atomic_exchange(&report.is_given, true);
}

void dropin_report_finish(MPI_Comm world, lmcoll_team *team)
{
    if (!report.has_world || !is_due())
        return;
    fetch_notes(world);
    struct dropin_summary *summary = summarize_own();
    if (!combine_figures(summary, world)) {
        lmi_warn("there is no report, since the host's MPI_Reduce failed");
        return;
    }
    lmcoll_team_info info = {.struct_size = sizeof info};
    if (team && lmcoll_team_query(team, &info) == LMNGR_OK)
        summary->team = info;
    if (report.rank == 0)
        give(summary);
}

/* A launcher that hears of the abort first drops what is still in the rank's pipe. */
static void let_launcher_read(void)
{
    enum { MOST_NAPS = 1000, NAP_US = 1000 };
    struct stat facts;
    if (fstat(STDERR_FILENO, &facts) != 0 || !S_ISFIFO(facts.st_mode))
        return;
    for (int naps = 0, unread; naps < MOST_NAPS && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread > 0; naps++)
        usleep(NAP_US);
}

void dropin_report_abort(void)
{
    if (!is_due())
        return;
    struct dropin_summary *summary = summarize_own();
    summary->aborted = true;
    give(summary);
    let_launcher_read();
}

void dropin_report_exit(void)
{
    if (report.prints_at_exit && !report.has_world && is_due())
        give(summarize_own());
}
