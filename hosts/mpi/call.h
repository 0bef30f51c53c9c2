/* One collective call in its general form, for whatever the short paths in short.h leave. */
#ifndef HOSTS_MPI_CALL_H
#define HOSTS_MPI_CALL_H

#include "hosts/mpi/comm.h"
#include "hosts/mpi/datatype.h"

/* Set while this thread calls the host's collectives for lmngr itself. */
extern _Thread_local bool dropin_calling_host;

static inline int dropin_forward(struct dropin_call *call, enum dropin_reason reason)
{
    call->reason = reason;
    return DROPIN_FORWARD;
}

static inline MPI_Count dropin_count_at(const void *counts, bool large, int index)
{
    return large ? ((const MPI_Count *)counts)[index] : ((const int *)counts)[index];
}

static inline MPI_Aint dropin_displ_at(const void *displs, bool large, int index)
{
    return large ? ((const MPI_Aint *)displs)[index] : ((const int *)displs)[index];
}

/* How a buffer is divided. */
enum dropin_blocks {
    DROPIN_UNUSED,
    DROPIN_ONE,     /* one block */
    DROPIN_EQUAL,   /* a block of `count` for each rank, back to back */
    DROPIN_COUNTED, /* a block of counts[i] for each rank, back to back */
    DROPIN_PLACED   /* a block of counts[i] for each rank, at displs[i] */
};

/* A buffer whose description has been checked. */
struct dropin_view {
    const struct dropin_buffer *buffer;
    enum dropin_blocks shape;
    int blocks;
    bool large;
    struct dropin_layout *layout; /* NULL if there are no elements */
    size_t element_size;
    size_t longest; /* elements in a block */
};

/* Hands a failure of the native layer to the communicator's error handler, and gives its class. */
__attribute__((cold)) int dropin_call_failed(MPI_Comm handle, lmngr_status status);

void dropin_calls_start(void);

/* ---- For move.c and reduce.c ---- */

/* They give MPI_SUCCESS, an MPI error class for a bad argument, a negative lmngr_status, or DROPIN_FORWARD if the team
 * cannot be made. Arguments are checked first, so a rank learns of its own mistake without waiting for the others. */
int dropin_move(const struct dropin_call *call, struct dropin_comm *comm);
int dropin_reduce(const struct dropin_call *call, struct dropin_comm *comm);

/* Whether the standard leaves the result of the call's predefined operation open. All ranks get the same answer. */
bool dropin_reduction_is_undefined(const struct dropin_call *call);

/* Checks view->buffer as `shape` says and fills in the rest. It is to be closed even if this fails. */
int dropin_view_open(struct dropin_view *view, const struct dropin_call *call, const struct dropin_comm *comm);
void dropin_view_close(const struct dropin_view *view);

static inline MPI_Count dropin_view_count(const struct dropin_view *view, int block)
{
    if (view->shape < DROPIN_COUNTED)
        return view->buffer->count;
    return view->large ? ((const MPI_Count *)view->buffer->counts)[block] : ((const int *)view->buffer->counts)[block];
}

/* The native layer moves only contiguous bytes, and no rank knows whether the others must pack theirs. So all ranks
 * cut each block's packed stream into windows of the same size, one native call for each. */
enum { DROPIN_WINDOW = 4 << 20, DROPIN_ALL_WINDOWS = 32 << 20 };

/* The window for a buffer of so many blocks. */
size_t dropin_window(int blocks);

/* Whether a block surely fits in one window. */
static inline bool dropin_fits_window(size_t bytes, int blocks)
{
    return bytes <= DROPIN_WINDOW && bytes * (size_t)blocks <= DROPIN_ALL_WINDOWS;
}

/* Memory for the length of a call: on the stack if it is small. Zero `heap` first, and free() it at the end. */
struct dropin_scratch {
    void *heap;
    _Alignas(LMI_CACHE_LINE) char local[2048];
};

/* Aligned to a cache line. NULL, with lmngr_last_error() set, if there is no memory. */
char *dropin_scratch_take(struct dropin_scratch *scratch, size_t bytes);

#endif
