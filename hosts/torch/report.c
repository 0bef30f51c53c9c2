/* LMNGR_REPORT: rank 0's own counts, printed when its last group closes. */
#include "hosts/torch/group.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const names[LMTORCH_KINDS] = {[LMCOLL_BARRIER] = "barrier",
                                                 [LMCOLL_BCAST] = "bcast",
                                                 [LMCOLL_REDUCE] = "reduce",
                                                 [LMCOLL_ALLREDUCE] = "allreduce",
                                                 [LMCOLL_GATHERV] = "gatherv",
                                                 [LMCOLL_SCATTERV] = "scatterv",
                                                 [LMCOLL_ALLGATHER] = "allgather",
                                                 [LMCOLL_ALLGATHERV] = "allgatherv",
                                                 [LMCOLL_ALLTOALLV] = "alltoallv",
                                                 [LMCOLL_REDUCE_SCATTER] = "reduce_scatter",
                                                 [LMCOLL_REDUCE_SCATTER_BLOCK] = "reduce_scatter_block",
                                                 [LMTORCH_SEND] = "send",
                                                 [LMTORCH_RECV] = "recv"};

static _Atomic uint64_t handled[LMTORCH_KINDS], forwarded;

/* The first group's description, or NULL if no report is due. The lock of the list of groups guards it. */
static char *heading;

void lmtorch_count(int kind)
{
    atomic_fetch_add_explicit(&handled[kind], 1, memory_order_relaxed);
}

void lmtorch_count_forwarded(void)
{
    atomic_fetch_add_explicit(&forwarded, 1, memory_order_relaxed);
}

uint64_t lmtorch_handled(void)
{
    uint64_t total = 0;
    for (size_t kind = 0; kind < LMTORCH_KINDS; kind++)
        total += handled[kind];
    return total;
}

void lmtorch_begin_report(lmcoll_team *team)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    free(heading);
    if (!team || lmcoll_team_query(team, &info) != LMNGR_OK ||
        asprintf(&heading, "%d rank%s on %d node%s, transports: %s\n%s", info.size, info.size == 1 ? "" : "s",
                 info.nodes, info.nodes == 1 ? "" : "s", *info.transports ? info.transports : "none", info.notes) < 0)
        heading = NULL;
}

void lmtorch_print_report(void)
{
    if (!heading)
        return;
    char *rest;
    for (const char *line = strtok_r(heading, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        lmi_warn("%s", line);
    for (size_t kind = 0; kind < LMTORCH_KINDS; kind++)
        if (handled[kind] > 0)
            lmi_warn("%s: %" PRIu64 " handled", names[kind], (uint64_t)handled[kind]);
    if (forwarded > 0)
        lmi_warn("allreduce: %" PRIu64 " forwarded (the operator was given another backend's group)",
                 (uint64_t)forwarded);
    lmi_warn("handled %" PRIu64 ", forwarded %" PRIu64, lmtorch_handled(), (uint64_t)forwarded);
    free(heading);
    heading = NULL;
}
