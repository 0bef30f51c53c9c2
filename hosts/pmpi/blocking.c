/* The host's other calls that block or poll, for a host that does not poll us. With nothing in flight, each is a jump
 * to the host's. */
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/progress.h"
#include "hosts/pmpi/words.h"

#if !DROPIN_HOST_POLLS_US

/* Ends a request whose start gave `code`. */
static int finish(int code, MPI_Request *request, MPI_Status *status)
{
    int done;
    if (code != MPI_SUCCESS)
        return code;
    return DROPIN_WAIT_IN_HOST(DROPIN_HOST(Wait)(request, status), DROPIN_HOST(Test)(request, &done, status), done);
}

/* `busy` is out of line, so that the usual case needs no frame. */
#define STAND_IN(symbol, arity, busy)                                                                                  \
    static __attribute__((noinline)) int busy_##symbol(DROPIN_WORDS(arity, uintptr_t))                                 \
    {                                                                                                                  \
        __attribute__((unused)) MPI_Request request;                                                                   \
        return busy;                                                                                                   \
    }                                                                                                                  \
    DROPIN_DEFINE_WORDS(symbol, arity)                                                                                 \
    {                                                                                                                  \
        return dropin_must_poll() ? busy_##symbol(DROPIN_WORDS(arity, )) : IN_HOST(symbol, arity);                     \
    }

#define IN_HOST(symbol, arity) DROPIN_HOST_WORDS(symbol, arity)(DROPIN_WORDS(arity, ))
#define POSTED(symbol, arity, status)                                                                                  \
    finish(DROPIN_HOST_WORDS(symbol, arity, MPI_Request *)(DROPIN_WORDS(arity, ), &request), &request, status)

#define SYMBOL(symbol, arity)
#define POLLS(symbol, arity) STAND_IN(symbol, arity, (dropin_poll(), IN_HOST(symbol, arity)))
#define BLOCKS(symbol, arity) STAND_IN(symbol, arity, DROPIN_BLOCK_IN_HOST(IN_HOST(symbol, arity)))
#define SENDS(symbol, posted, arity) STAND_IN(symbol, arity, POSTED(posted, arity, MPI_STATUS_IGNORE))
#define RECEIVES(symbol, posted, arity, shared_arity)                                                                  \
    STAND_IN(symbol, arity, POSTED(posted, shared_arity, (MPI_Status *)word##arity))
#include "hosts/pmpi/symbols.def"

LMI_SHARED int PMPI_Sendrecv(const void *sendbuf, int sendcount, MPI_Datatype sendtype, int dest, int sendtag,
                             void *recvbuf, int recvcount, MPI_Datatype recvtype, int source, int recvtag,
                             MPI_Comm comm, MPI_Status *status)
{
    if (!dropin_must_poll())
        return DROPIN_HOST(Sendrecv)(sendbuf, sendcount, sendtype, dest, sendtag, recvbuf, recvcount, recvtype, source,
                                     recvtag, comm, status);
    MPI_Request receive, send;
    int code = DROPIN_HOST(Irecv)(recvbuf, recvcount, recvtype, source, recvtag, comm, &receive);
    if (code != MPI_SUCCESS)
        return code;
    code =
        finish(DROPIN_HOST(Isend)(sendbuf, sendcount, sendtype, dest, sendtag, comm, &send), &send, MPI_STATUS_IGNORE);
    if (code != MPI_SUCCESS)
        PMPI_Cancel(&receive);
    int received = finish(MPI_SUCCESS, &receive, status);
    return code == MPI_SUCCESS ? received : code;
}
DROPIN_EXPORT(Sendrecv);

LMI_SHARED int PMPI_Probe(int source, int tag, MPI_Comm comm, MPI_Status *status)
{
    int found;
    return DROPIN_WAIT_IN_HOST(DROPIN_HOST(Probe)(source, tag, comm, status),
                               DROPIN_HOST(Iprobe)(source, tag, comm, &found, status), found);
}
DROPIN_EXPORT(Probe);

LMI_SHARED int PMPI_Mprobe(int source, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status)
{
    int found;
    return DROPIN_WAIT_IN_HOST(DROPIN_HOST(Mprobe)(source, tag, comm, message, status),
                               DROPIN_HOST(Improbe)(source, tag, comm, &found, message, status), found);
}
DROPIN_EXPORT(Mprobe);

LMI_SHARED int PMPI_Win_wait(MPI_Win win)
{
    int done;
    return DROPIN_WAIT_IN_HOST(DROPIN_HOST(Win_wait)(win), DROPIN_HOST(Win_test)(win, &done), done);
}
DROPIN_EXPORT(Win_wait);

#endif
