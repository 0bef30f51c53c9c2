/* A finished report, between counting it and writing it. */
#ifndef HOSTS_MPI_REPORT_SUMMARY_H
#define HOSTS_MPI_REPORT_SUMMARY_H

#include "hosts/mpi/report/report.h"
#include "lmngr/core/error.h"
#include <limits.h>
#include <stdio.h>

/* Class 0 holds sizes up to 64 bytes, each next one up to 8 times as many, and the last the rest. */
enum { DROPIN_SIZE_CLASSES = 7, DROPIN_NOTES_BYTES = 4 * LMI_ERROR_BYTES };

static inline size_t dropin_class_most(int size_class)
{
    return size_class == DROPIN_SIZE_CLASSES - 1 ? SIZE_MAX : (size_t)64 << (3 * size_class);
}

static inline size_t dropin_class_least(int size_class)
{
    return size_class == 0 ? 0 : dropin_class_most(size_class - 1) + 1;
}

/* One rank's figures, or a reduction of all ranks', for which it is an array of int64_t. */
struct dropin_figures {
    int64_t wall_ns, handled, forwarded, internal;
    int64_t outcomes[DROPIN_FUNCTIONS][DROPIN_REASONS];
    struct dropin_cell {
        int64_t ranks, calls, forwarded, ns;
    } cells[DROPIN_FUNCTIONS][DROPIN_SIZE_CLASSES];
};

struct dropin_summary {
    const char *front_end;
    int rank, size;
    bool aborted;
    int ranks_covered;
    lmcoll_team_info team; /* zeros if there is none */
    char notes[DROPIN_NOTES_BYTES];
    struct dropin_figures least, most, total; /* a cell's least is over the ranks that made such a call */
};

extern const char *const dropin_reason_texts[DROPIN_REASONS];

void dropin_report_write_text(FILE *out, const struct dropin_summary *summary);
void dropin_report_write_json(FILE *out, const struct dropin_summary *summary);

/* Expands the pattern into an absolute path, and checks that it can be written. */
lmngr_status dropin_report_name_file(const char *pattern, char path[PATH_MAX]);

/* Replaces the file in one step. */
lmngr_status dropin_report_save(const char *path, const char *text, size_t len);

#endif
