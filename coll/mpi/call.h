/* One collective call in its general form, for whatever the short paths in collectives.c leave. */
#ifndef COLL_MPI_CALL_H
#define COLL_MPI_CALL_H

#include "coll/mpi/comm.h"
#include "coll/mpi/datatype.h"

/* In place of an MPI error code: the caller is to hand the call to the host. */
enum { COLL_FORWARD = -1 };

/* A buffer as the program describes it: blocks of `count` elements, or else of counts[i] at displs[i]. */
struct coll_buffer {
    const void *address;
    MPI_Datatype type;
    MPI_Count count;
    const void *counts, *displs;
};

struct coll_call {
    lmcoll_collective collective;
    bool large; /* the arrays hold MPI_Count and MPI_Aint, not int */
    int root;
    MPI_Op op;
    struct coll_buffer send, recv;
};

/* How a buffer is divided. */
enum coll_blocks {
    COLL_UNUSED,
    COLL_ONE,     /* one block */
    COLL_EQUAL,   /* a block of `count` for each rank, back to back */
    COLL_COUNTED, /* a block of counts[i] for each rank, back to back */
    COLL_PLACED   /* a block of counts[i] for each rank, at displs[i] */
};

/* A buffer whose description has been checked. */
struct coll_view {
    const struct coll_buffer *buffer;
    enum coll_blocks shape;
    int blocks;
    bool large;
    struct coll_layout *layout; /* NULL if there are no elements */
    size_t element_size;
    size_t longest; /* elements in a block */
};

/* Runs the call and counts it. Gives COLL_FORWARD, or an MPI error code that has been through the error handler. */
int coll_call_run(const struct coll_call *call, MPI_Comm handle);

/* Hands a failure of the native layer to the communicator's error handler, and gives its class. */
__attribute__((cold)) int coll_call_failed(MPI_Comm handle, lmngr_status status);

void coll_calls_start(void);

/* ---- For move.c and reduce.c ---- */

/* They give MPI_SUCCESS, an MPI error class for a bad argument, or a negative lmngr_status. */
int coll_move(const struct coll_call *call, const struct coll_comm *comm);
int coll_reduce(const struct coll_call *call, const struct coll_comm *comm);

/* Whether the standard leaves the result of the call's predefined operation open. All ranks get the same answer. */
bool coll_reduction_is_undefined(const struct coll_call *call);

/* Checks view->buffer as `shape` says and fills in the rest. It is to be closed even if this fails. */
int coll_view_open(struct coll_view *view, const struct coll_call *call, const struct coll_comm *comm);
void coll_view_close(const struct coll_view *view);

static inline MPI_Count coll_view_count(const struct coll_view *view, int block)
{
    if (view->shape < COLL_COUNTED)
        return view->buffer->count;
    return view->large ? ((const MPI_Count *)view->buffer->counts)[block] : ((const int *)view->buffer->counts)[block];
}

/* The native layer moves only contiguous bytes, and no rank knows whether the others must pack theirs. So all ranks
 * cut each block's packed stream into windows of the same size, one native call for each. */
enum { COLL_WINDOW = 4 << 20, COLL_ALL_WINDOWS = 32 << 20 };

/* The window for a buffer of so many blocks. */
size_t coll_window(int blocks);

/* Whether a block surely fits in one window. */
static inline bool coll_fits_window(size_t bytes, int blocks)
{
    return bytes <= COLL_WINDOW && bytes * (size_t)blocks <= COLL_ALL_WINDOWS;
}

/* Memory for the length of a call: on the stack if it is small. Zero `heap` first, and free() it at the end. */
struct coll_scratch {
    void *heap;
    _Alignas(LMI_CACHE_LINE) char local[2048];
};

/* Aligned to a cache line. NULL, with lmngr_last_error() set, if there is no memory. */
char *coll_scratch_take(struct coll_scratch *scratch, size_t bytes);

#endif
