#include "hosts/mpi/work/work.h"

#include <string.h>

size_t dropin_work_window(const struct dropin_call *call, int blocks)
{
    enum { LEAST = 4096 };
    /* LMNGR_CHECK must see the program's own sizes, and the same number of calls on ranks that disagree. */
    if (dropin_settings.checking || call->form != DROPIN_FORM_BLOCKING)
        return SIZE_MAX;
    if (dropin_fits_window(DROPIN_WINDOW, blocks))
        return DROPIN_WINDOW;
    return lmi_max(DROPIN_ALL_WINDOWS / (size_t)blocks, LEAST);
}

int dropin_buffer_check(const void *address, const char *role, size_t count, const struct dropin_layout *layout,
                        bool displaced)
{
    ptrdiff_t bytes;
    if (address == MPI_IN_PLACE)
        return LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer cannot be MPI_IN_PLACE here", role);
    if (__builtin_mul_overflow(count, layout->size, &bytes))
        return LMI_FAIL(MPI_ERR_COUNT, "%zu elements of %zu bytes are more than memory can hold", count, layout->size);
    /* NULL is also MPI_BOTTOM, from which only displacements or a derived type can lead to data. */
    if (!address && !displaced && bytes > 0 && !layout->places && layout->parts[0].offset == 0 &&
        !layout->parts[0].child)
        return LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer is NULL", role);
    return MPI_SUCCESS;
}

int dropin_work_open(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm)
{
    work->args = dropin_native_args(call);
    work->reduces = dropin_is_reduction(call->collective);
    work->is_void = false;
    work->window = SIZE_MAX;
    work->done = 0;
    dropin_scratch_open(&work->scratch);
    /* GCC would clear it with a string instruction that is slow to start. */
    explicit_bzero(&work->move, lmi_max(sizeof work->move, sizeof work->reduction));
    if (!work->reduces) {
        work->move.rank = comm->rank;
        work->move.most_kept = SIZE_MAX;
    }
    if (call->root < 0 || call->root >= comm->size)
        return LMI_FAIL(MPI_ERR_ROOT, "the root is %d, but the ranks are 0 to %d", call->root, comm->size - 1);
    if (call->collective == LMCOLL_BARRIER)
        return MPI_SUCCESS;
    return work->reduces ? dropin_reduction_open(work, call, comm) : dropin_move_open(work, call, comm);
}

void dropin_work_pack(struct dropin_work *work)
{
    if (work->reduces)
        dropin_reduction_pack(work);
    else
        dropin_move_pack(work);
}

static lmngr_status unpack_window(struct dropin_work *work, lmngr_status status)
{
    if (work->reduces && status == LMNGR_OK)
        dropin_reduction_unpack(work);
    else if (!work->reduces && (status == LMNGR_OK || status == LMNGR_ERR_TRUNCATED))
        dropin_move_unpack(work);
    return status;
}

/* A rank that has too little room for its own block still does its part, so that the next collective works. */
static lmngr_status conclude(const struct dropin_work *work, lmngr_status status)
{
    if (status != LMNGR_OK || work->reduces || !work->move.truncates)
        return status;
    return LMI_FAIL(LMNGR_ERR_TRUNCATED,
                    "rank %d sends itself more than it has room for; counts and datatypes must "
                    "agree",
                    work->move.rank);
}

lmngr_status dropin_work_unpack(struct dropin_work *work, lmngr_status status)
{
    return conclude(work, unpack_window(work, status));
}

lmngr_status dropin_work_run(struct dropin_work *work, lmcoll_team *team)
{
    lmngr_status result = LMNGR_OK;
    do {
        dropin_work_pack(work);
        lmngr_status status = unpack_window(work, lmcoll_run(team, &work->args));
        /* Other blocks may have windows left after one was cut short. */
        if (status != LMNGR_OK && (result = status) != LMNGR_ERR_TRUNCATED)
            return status;
    } while (work->window != SIZE_MAX && (work->reduces ? dropin_reduction_advance(work) : dropin_move_advance(work)));
    return conclude(work, result);
}

void dropin_work_close(struct dropin_work *work)
{
    if (work->reduces)
        dropin_reduction_close(&work->reduction);
    else
        dropin_move_close(&work->move);
    dropin_scratch_close(&work->scratch);
}
