/* Waits and tests. The host does the work; these keep our requests moving meanwhile, and raise their errors. */
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/progress.h"

static inline bool may_have_failed(void)
{
    return LMI_UNLIKELY(atomic_load_explicit(&dropin_any_request_failed, memory_order_relaxed));
}

static inline int ended_one(int code)
{
    return may_have_failed() ? dropin_raise_failure(code) : code;
}

/* *count may be unset unless a request has ended. */
static inline int ended_many(int code, const int *count, MPI_Status *statuses)
{
    return may_have_failed() && count ? dropin_raise_failures(code, *count, statuses) : code;
}

static inline void begin_wait(void)
{
    if (may_have_failed())
        dropin_forget_failure();
}

static inline void begin_test(void)
{
    begin_wait();
    if (dropin_must_poll())
        dropin_poll();
}

LMI_SHARED int PMPI_Test(MPI_Request *request, int *flag, MPI_Status *status)
{
    begin_test();
    return ended_one(DROPIN_HOST(Test)(request, flag, status));
}
DROPIN_EXPORT(Test);

/* The hosts' headers call `ind` index or indx. */
LMI_SHARED int PMPI_Testany(int count, MPI_Request requests[], int *ind, int *flag, MPI_Status *status)
{
    begin_test();
    return ended_one(DROPIN_HOST(Testany)(count, requests, ind, flag, status));
}
DROPIN_EXPORT(Testany);

LMI_SHARED int PMPI_Testall(int count, MPI_Request requests[], int *flag, MPI_Status *statuses)
{
    begin_test();
    return ended_many(DROPIN_HOST(Testall)(count, requests, flag, statuses), &count, statuses);
}
DROPIN_EXPORT(Testall);

LMI_SHARED int PMPI_Testsome(int count, MPI_Request requests[], int *outcount, int indices[], MPI_Status *statuses)
{
    begin_test();
    return ended_many(DROPIN_HOST(Testsome)(count, requests, outcount, indices, statuses), outcount, statuses);
}
DROPIN_EXPORT(Testsome);

LMI_SHARED int PMPI_Wait(MPI_Request *request, MPI_Status *status)
{
    if (request && *request == atomic_load_explicit(&dropin_latest_handle, memory_order_relaxed) &&
        dropin_wait_for_latest(request, status))
        return MPI_SUCCESS;
    int done;
    begin_wait();
    return ended_one(
        DROPIN_WAIT_IN_HOST(DROPIN_HOST(Wait)(request, status), DROPIN_HOST(Test)(request, &done, status), done));
}
DROPIN_EXPORT(Wait);

LMI_SHARED int PMPI_Waitany(int count, MPI_Request requests[], int *ind, MPI_Status *status)
{
    int done;
    begin_wait();
    return ended_one(DROPIN_WAIT_FOR_MANY(count, DROPIN_HOST(Waitany)(count, requests, ind, status),
                                          DROPIN_HOST(Testany)(count, requests, ind, &done, status), done));
}
DROPIN_EXPORT(Waitany);

LMI_SHARED int PMPI_Waitall(int count, MPI_Request requests[], MPI_Status *statuses)
{
    int done;
    begin_wait();
    return ended_many(DROPIN_WAIT_FOR_MANY(count, DROPIN_HOST(Waitall)(count, requests, statuses),
                                           DROPIN_HOST(Testall)(count, requests, &done, statuses), done),
                      &count, statuses);
}
DROPIN_EXPORT(Waitall);

LMI_SHARED int PMPI_Waitsome(int count, MPI_Request requests[], int *outcount, int indices[], MPI_Status *statuses)
{
    begin_wait();
    return ended_many(DROPIN_WAIT_FOR_MANY(count, DROPIN_HOST(Waitsome)(count, requests, outcount, indices, statuses),
                                           DROPIN_HOST(Testsome)(count, requests, outcount, indices, statuses),
                                           *outcount),
                      outcount, statuses);
}
DROPIN_EXPORT(Waitsome);
