/* Any call as native ones: its arguments are checked, and its data is packed and unpacked a window at a time.
 *
 *     open; do { pack; the native call with `args`; unpack; } while (advance); close
 *
 * A non-blocking or persistent call has one window, since ranks could not agree on the order of further ones among the
 * calls that follow. Once it is open it needs none of the program's arrays and handles. */
#ifndef HOSTS_MPI_WORK_WORK_H
#define HOSTS_MPI_WORK_WORK_H

#include "hosts/mpi/comm/comm.h"
#include "hosts/mpi/datatype/datatype.h"
#include "hosts/mpi/work/scratch.h"
#include "hosts/mpi/work/userop.h"

/* What goes to one rank or comes from it. */
struct dropin_block {
    struct dropin_layout *layout;
    uintptr_t origin; /* of its first element */
    size_t bytes;     /* packed; 0 once it is done with */
};

/* The sending or the receiving half of a call that moves data. */
struct dropin_side {
    int count;
    bool staged;  /* the native layer cannot use the program's buffer */
    bool repeats; /* all blocks are the same one */
    struct dropin_block *blocks;
    size_t longest;
    char *staging;
    size_t *lengths; /* of the blocks in the present window */
    ptrdiff_t *displs;
};

struct dropin_move {
    struct dropin_side send, recv;
    int rank;
    bool in_place, truncates;
    /* A rank's block to itself, where the native layer is not to copy it. */
    struct dropin_block own_from, own_to;
    size_t most_kept; /* of a block that is received */
    size_t *received;
    lmcoll_neighbors neighbors;
};

struct dropin_reduction {
    struct dropin_layout *layout; /* NULL if there are no elements */
    uintptr_t input, output;
    bool in_place, has_output, staged;
    int blocks, own;
    size_t *totals, *counts; /* elements of each block: in all, and in the present window */
    size_t longest;
    size_t stride; /* of the native layer's elements */
    struct dropin_user_op *user;
};

struct dropin_work {
    lmcoll_args args;
    bool reduces;
    bool is_void;        /* there is nothing to do, on any rank */
    size_t window, done; /* bytes of each block, or elements in a reduction */
    union {
        struct dropin_move move;
        struct dropin_reduction reduction;
    };
    struct dropin_scratch scratch;
};

/* Gives MPI_SUCCESS or a failure, without involving other ranks. It is to be closed either way. */
int dropin_work_open(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm);
void dropin_work_pack(struct dropin_work *work);

/* Takes the native call's status, and gives the program's. */
lmngr_status dropin_work_unpack(struct dropin_work *work, lmngr_status status);

/* Runs all the windows of a blocking call. */
lmngr_status dropin_work_run(struct dropin_work *work, lmcoll_team *team);

/* It calls the host if the work has a user's operation. */
void dropin_work_close(struct dropin_work *work);

/* Whether the standard leaves the result of the call's predefined operation open. All ranks get the same answer. */
bool dropin_reduction_is_undefined(const struct dropin_call *call);

/* ---- Between work.c and its two kinds ---- */

static inline bool dropin_checks_empty_calls(void)
{
    return DROPIN_SEES_EMPTY_CALLS && dropin_settings.checking;
}

/* The window in bytes for a buffer of so many blocks, or SIZE_MAX. */
size_t dropin_work_window(const struct dropin_call *call, int blocks);

int dropin_move_open(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm);
void dropin_move_pack(struct dropin_work *work);
void dropin_move_unpack(const struct dropin_work *work);
bool dropin_move_advance(struct dropin_work *work);
void dropin_move_close(const struct dropin_move *move);

int dropin_reduction_open(struct dropin_work *work, const struct dropin_call *call, const struct dropin_comm *comm);
void dropin_reduction_pack(const struct dropin_work *work);
void dropin_reduction_unpack(const struct dropin_work *work);
bool dropin_reduction_advance(struct dropin_work *work);
void dropin_reduction_close(const struct dropin_reduction *reduction);

/* Checks and describes the blocks of a call that moves data, as the program gave them. */
int dropin_blocks_read(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm);

/* Checks a buffer of `count` elements. `displaced` says that whole addresses are added to it. */
int dropin_buffer_check(const void *address, const char *role, size_t count, const struct dropin_layout *layout,
                        bool displaced);

#endif
