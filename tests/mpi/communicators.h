/* Every way in which MPI makes an intracommunicator. */
#ifndef TESTS_MPI_COMMUNICATORS_H
#define TESTS_MPI_COMMUNICATORS_H

#include "tests/mpi/trial.h"

enum way {
    DUP,
    DUP_WITH_INFO,
    IDUP,
    IDUP_WITH_INFO,
    SPLIT,
    SPLIT_TYPE,
    CREATE,
    CREATE_GROUP,
    MERGE,
    RING,
    GRID_ROW,
    GRAPH,
    DIST_GRAPH,
    DIST_GRAPH_ADJACENT,
    FROM_GROUP,
    WAYS
};

/* Collective over `parent`, whose ranks pass the same seed. Some may get MPI_COMM_NULL. A way that the host lacks is
 * replaced by one like it. */
MPI_Comm make_comm(enum way way, MPI_Comm parent, uint64_t seed);

#endif
