/* The report as LMNGR_REPORT=1 prints it. */
#include "hosts/mpi/report/summary.h"
#include <inttypes.h>
#include <string.h>

struct word {
    char text[48];
};

static struct word size_word(size_t bytes)
{
    struct word word;
    int shift = bytes >= 1 << 20 ? 20 : bytes >= 1 << 10 ? 10 : 0;
    snprintf(word.text, sizeof word.text, "%zu%s", bytes >> shift, shift == 20 ? "M" : shift == 10 ? "k" : "");
    return word;
}

static struct word class_word(int size_class)
{
    struct word word;
    bool is_last = size_class == DROPIN_SIZE_CLASSES - 1;
    snprintf(word.text, sizeof word.text, "%s%.20s",
             is_last ? ">" : "<=", size_word(dropin_class_most(size_class - is_last)).text);
    return word;
}

static struct word calls_word(int64_t least, int64_t most)
{
    struct word word;
    if (least == most)
        snprintf(word.text, sizeof word.text, "%" PRId64, most);
    else
        snprintf(word.text, sizeof word.text, "%" PRId64 "-%" PRId64, least, most);
    return word;
}

static const char *plural(int count)
{
    return count == 1 ? "" : "s";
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

static void write_job(FILE *out, const struct dropin_summary *summary)
{
    const lmcoll_team_info *team = &summary->team;
    if (summary->aborted)
        fprintf(out, "lmngr: rank %d of %d called MPI_Abort, and these are its own calls\n", summary->rank,
                summary->size);
    if (team->size > 0) {
        fprintf(out, "lmngr: %d rank%s on %d node%s, transports: %s\n", team->size, plural(team->size), team->nodes,
                plural(team->nodes), *team->transports ? team->transports : "none needed");
        write_lines(out, team->notes);
    }
    write_lines(out, summary->notes);
}

static void write_outcomes(FILE *out, const struct dropin_figures *most)
{
    for (int function = 0; function < DROPIN_FUNCTIONS; function++)
        if (most->outcomes[function][DROPIN_HANDLED] > 0)
            fprintf(out, "lmngr: %s: %" PRId64 " handled\n", dropin_function_names[function],
                    most->outcomes[function][DROPIN_HANDLED]);
    for (int function = 0; function < DROPIN_FUNCTIONS; function++)
        for (int reason = DROPIN_HANDLED + 1; reason < DROPIN_REASONS; reason++)
            if (most->outcomes[function][reason] > 0)
                fprintf(out, "lmngr: %s: %" PRId64 " forwarded (%s)\n", dropin_function_names[function],
                        most->outcomes[function][reason], dropin_reason_texts[reason]);
    if (most->internal > 0)
        fprintf(out, "lmngr: the host's own collectives: %" PRId64 " run, beside those counted\n", most->internal);
}

static double percent_of_wall(int64_t ns, const struct dropin_summary *summary)
{
    return 100.0 * (double)ns / (double)(summary->total.wall_ns + 1);
}

static void write_row(FILE *out, const struct dropin_summary *summary, int function, int size_class)
{
    const struct dropin_cell *least = &summary->least.cells[function][size_class],
                             *most = &summary->most.cells[function][size_class],
                             *total = &summary->total.cells[function][size_class];
    const char *runner = total->forwarded == 0 ? "lmngr" : total->forwarded == total->calls ? "host" : "both";
    fprintf(out, "lmngr: %-21s %6s %6s %6" PRId64 " %11s %10.2f %11.3f %11.3f %6.1f%%\n",
            dropin_function_names[function], class_word(size_class).text, runner, total->ranks,
            calls_word(least->calls, most->calls).text, (double)total->ns / (double)total->calls / 1e3,
            (double)least->ns / 1e6, (double)most->ns / 1e6, percent_of_wall(total->ns, summary));
}

static void write_table(FILE *out, const struct dropin_summary *summary)
{
    if (summary->total.handled + summary->total.forwarded == 0)
        return;
    fprintf(out, "lmngr: %-21s %6s %6s %6s %11s %10s %11s %11s %7s\n", "collective", "bytes", "run by", "ranks",
            "calls", "us a call", "least ms", "most ms", "of wall");
    int64_t ns = 0;
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        for (int size_class = 0; size_class < DROPIN_SIZE_CLASSES; size_class++) {
            if (summary->total.cells[function][size_class].calls > 0)
                write_row(out, summary, function, size_class);
            ns += summary->total.cells[function][size_class].ns;
        }
    }
    fprintf(out, "lmngr: collectives took %.1f%% of the wall time, which was %.3f s\n", percent_of_wall(ns, summary),
            (double)summary->most.wall_ns / 1e9);
}

void dropin_report_write_text(FILE *out, const struct dropin_summary *summary)
{
    write_job(out, summary);
    write_outcomes(out, &summary->most);
    write_table(out, summary);
    fprintf(out, "lmngr: handled %" PRId64 ", forwarded %" PRId64 "\n", summary->most.handled, summary->most.forwarded);
}
