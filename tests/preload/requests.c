/* Non-blocking collectives as MPI_Requests, on 2 ranks. Usage: requests single|multiple
 * Those are thread levels. It prints how many calls lmngr must have handled. */
#include "lmngr/core/base.h"
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define POST(call) ((void)posted++, CHECK((call) == MPI_SUCCESS))

enum { LONG = 1 << 19, MIXED = 6 };

static int rank, peer;
static _Atomic int posted;
static int forwarded;
static pthread_t main_thread;
static bool is_threaded; /* as far as the host knows */
static const char *context = "";

static void fail(int line, const char *text)
{
    fprintf(stderr, "requests.c:%d: rank %d, %s: %s\n", line, rank, context, text);
    _Exit(EXIT_FAILURE);
}

/* ---- Every wait and test ends ours and the host's alike. Each of these gives how many it ended. ---- */

static int by_wait(MPI_Request *requests, MPI_Status *statuses)
{
    for (int i = MIXED - 1; i >= 0; i--)
        CHECK(MPI_Wait(&requests[i], &statuses[i]) == MPI_SUCCESS);
    return MIXED;
}

static int by_test(MPI_Request *requests, MPI_Status *statuses)
{
    int ended = 0;
    for (int i = 0, done; i < MIXED; i++)
        if (requests[i] != MPI_REQUEST_NULL && MPI_Test(&requests[i], &done, &statuses[i]) == MPI_SUCCESS)
            ended += done;
    return ended;
}

static int by_get_status(MPI_Request *requests, MPI_Status *statuses)
{
    for (int i = 0, done; i < MIXED; i++)
        if (MPI_Request_get_status(requests[i], &done, &statuses[i]) != MPI_SUCCESS || !done)
            return 0;
    return by_test(requests, statuses);
}

static int by_waitall(MPI_Request *requests, MPI_Status *statuses)
{
    CHECK(MPI_Waitall(MIXED, requests, statuses) == MPI_SUCCESS);
    return MIXED;
}

static int by_testall(MPI_Request *requests, MPI_Status *statuses)
{
    int done;
    CHECK(MPI_Testall(MIXED, requests, &done, statuses) == MPI_SUCCESS);
    return done ? MIXED : 0;
}

static int by_waitany(MPI_Request *requests, MPI_Status *statuses)
{
    int index;
    MPI_Status status;
    CHECK(MPI_Waitany(MIXED, requests, &index, &status) == MPI_SUCCESS && index != MPI_UNDEFINED);
    statuses[index] = status;
    return 1;
}

static int by_testany(MPI_Request *requests, MPI_Status *statuses)
{
    int index, done;
    MPI_Status status;
    CHECK(MPI_Testany(MIXED, requests, &index, &done, &status) == MPI_SUCCESS);
    if (done)
        statuses[index] = status;
    return done;
}

static int by_some(__typeof__(&MPI_Waitsome) end_some, MPI_Request *requests, MPI_Status *statuses)
{
    int ended, indices[MIXED];
    MPI_Status some[MIXED];
    CHECK(end_some(MIXED, requests, &ended, indices, some) == MPI_SUCCESS && ended != MPI_UNDEFINED);
    for (int i = 0; i < ended; i++)
        statuses[indices[i]] = some[i];
    return ended;
}

static int by_waitsome(MPI_Request *requests, MPI_Status *statuses)
{
    return by_some(MPI_Waitsome, requests, statuses);
}

static int by_testsome(MPI_Request *requests, MPI_Status *statuses)
{
    return by_some(MPI_Testsome, requests, statuses);
}

/* clang-format off */
#define NAMED(function) {#function, function}
/* clang-format on */

static const struct ending {
    const char *name;
    int (*end)(MPI_Request *requests, MPI_Status *statuses);
} endings[] = {NAMED(by_wait),    NAMED(by_test),    NAMED(by_get_status), NAMED(by_waitall), NAMED(by_testall),
               NAMED(by_waitany), NAMED(by_testany), NAMED(by_waitsome),   NAMED(by_testsome)};

static void mix_with_the_hosts(const struct ending *ending, MPI_Comm comm)
{
    int own = rank + 1, theirs = 0, sum = 0, both[2] = {0}, word = 7 * rank, is_cancelled;
    MPI_Request requests[MIXED];
    MPI_Status statuses[MIXED];
    MPI_Irecv(&theirs, 1, MPI_INT, peer, 9, comm, &requests[0]);
    POST(MPI_Iallreduce(&own, &sum, 1, MPI_INT, MPI_SUM, comm, &requests[1]));
    POST(MPI_Iallgather(&own, 1, MPI_INT, both, 1, MPI_INT, MPI_COMM_WORLD, &requests[2]));
    MPI_Issend(&own, 1, MPI_INT, peer, 9, comm, &requests[3]);
    POST(MPI_Ibcast(&word, 1, MPI_INT, 1, comm, &requests[4]));
    POST(MPI_Ibarrier(comm, &requests[5]));
    for (int ended = 0; ended < MIXED;)
        ended += ending->end(requests, statuses);
    for (int i = 0; i < MIXED; i++)
        CHECK(requests[i] == MPI_REQUEST_NULL);
    CHECK(theirs == peer + 1 && sum == 3 && both[0] == 1 && both[1] == 2 && word == 7);
    CHECK(statuses[0].MPI_SOURCE == peer && statuses[0].MPI_TAG == 9);
    CHECK(MPI_Test_cancelled(&statuses[1], &is_cancelled) == MPI_SUCCESS && !is_cancelled);
}

static void requests_mix(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    for (const struct ending *ending = endings; ending < endings + LMI_COUNT(endings); ending++) {
        context = ending->name;
        mix_with_the_hosts(ending, comm);
    }
    MPI_Comm_free(&comm);
}

/* ---- Requests move inside every call. Rank 0 is in one of these until rank 1, after its wait, joins it. ---- */

static MPI_Comm other, across;
static MPI_Win window;

static void receive_token(void)
{
    int token;
    MPI_Status status;
    MPI_Recv(&token, 1, MPI_INT, peer, 5, other, &status);
    CHECK(token == peer && status.MPI_SOURCE == peer && status.MPI_TAG == 5);
}

/* True on rank 1. */
static bool sends_token(void)
{
    return rank == 1 && MPI_Send(&rank, 1, MPI_INT, peer, 5, other) == MPI_SUCCESS;
}

static void in_recv(void)
{
    if (!sends_token())
        receive_token();
}

static void in_ssend(void)
{
    if (rank == 0)
        MPI_Ssend(&rank, 1, MPI_INT, peer, 5, other);
    else
        receive_token();
}

static void in_sendrecv(void)
{
    int token;
    MPI_Status status;
    MPI_Sendrecv(&rank, 1, MPI_INT, peer, 5, &token, 1, MPI_INT, peer, 5, other, &status);
    CHECK(token == peer && status.MPI_SOURCE == peer);
}

static void in_probe(void)
{
    if (!sends_token() && MPI_Probe(peer, 5, other, MPI_STATUS_IGNORE) == MPI_SUCCESS)
        receive_token();
}

static void in_iprobe(void)
{
    if (sends_token())
        return;
    for (int found = 0; !found;)
        MPI_Iprobe(peer, 5, other, &found, MPI_STATUS_IGNORE);
    receive_token();
}

static void in_mprobe(void)
{
    int token;
    MPI_Message message;
    if (sends_token())
        return;
    MPI_Mprobe(peer, 5, other, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&token, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    CHECK(token == peer);
}

static void in_wait(void)
{
    int token;
    MPI_Request request;
    if (sends_token())
        return;
    MPI_Irecv(&token, 1, MPI_INT, peer, 5, other, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void in_our_barrier(void)
{
    POST(MPI_Barrier(other));
}

static void in_forwarded_barrier(void)
{
    forwarded++;
    MPI_Barrier(across);
}

static void in_sendrecv_replace(void)
{
    int token = rank;
    MPI_Sendrecv_replace(&token, 1, MPI_INT, peer, 5, peer, 5, other, MPI_STATUS_IGNORE);
    CHECK(token == peer);
}

static void in_comm_split(void)
{
    MPI_Comm comm;
    MPI_Comm_split(other, 0, 0, &comm);
    MPI_Comm_free(&comm);
}

static void in_win_fence(void)
{
    MPI_Win_fence(0, window);
}

#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
/* Too long for the host to deliver before it is received. */
static void in_buffered_send(bool detaches)
{
    static int sent[LONG], room[LONG + MPI_BSEND_OVERHEAD];
    void *detached;
    int size;
    if (rank == 1) {
        MPI_Recv(sent, LONG, MPI_INT, peer, 6, other, MPI_STATUS_IGNORE);
        return;
    }
    MPI_Comm_attach_buffer(other, room, sizeof room);
    MPI_Bsend(sent, LONG, MPI_INT, peer, 6, other);
    if (!detaches)
        MPI_Comm_flush_buffer(other);
    MPI_Comm_detach_buffer(other, &detached, &size);
    CHECK(detached == room);
}

static void in_flush_buffer(void)
{
    in_buffered_send(false);
}

static void in_detach_buffer(void)
{
    in_buffered_send(true);
}
#endif

static const struct call {
    const char *name;
    void (*make)(void);
} calls[] = {NAMED(in_recv),
             NAMED(in_ssend),
             NAMED(in_sendrecv),
             NAMED(in_probe),
             NAMED(in_iprobe),
             NAMED(in_mprobe),
             NAMED(in_wait),
             NAMED(in_our_barrier),
             NAMED(in_forwarded_barrier),
             NAMED(in_sendrecv_replace),
             NAMED(in_comm_split),
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
             NAMED(in_flush_buffer),
             NAMED(in_detach_buffer),
#endif
             NAMED(in_win_fence)};

/* Rank 1 starts late, and the sum takes several steps, so rank 0 cannot have done its part at its own start. */
static void sum_during(void (*make_call)(void), MPI_Comm comm)
{
    static int values[LONG];
    for (int i = 0; i < LONG; i++)
        values[i] = i + rank;
    MPI_Request request;
    if (rank == 1)
        receive_token();
    POST(MPI_Iallreduce(MPI_IN_PLACE, values, LONG, MPI_INT, MPI_SUM, comm, &request));
    if (rank == 0) {
        MPI_Send(&rank, 1, MPI_INT, peer, 5, other);
        make_call();
    }
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    if (rank == 1)
        make_call();
    for (int i = 0; i < LONG; i++)
        CHECK(values[i] == 2 * i + 1);
}

/* Also as the first calls on a new communicator. */
static void requests_move_inside_calls(void)
{
    int *exposed;
    MPI_Intercomm_create(MPI_COMM_SELF, 0, other, peer, 1, &across);
    MPI_Win_allocate(sizeof *exposed, 1, MPI_INFO_NULL, other, &exposed, &window);
    for (const struct call *call = calls; call < calls + LMI_COUNT(calls); call++) {
        MPI_Comm fresh;
        context = call->name;
        sum_during(call->make, MPI_COMM_WORLD);
        MPI_Comm_dup(MPI_COMM_WORLD, &fresh);
        sum_during(call->make, fresh);
        MPI_Comm_free(&fresh);
    }
    MPI_Win_free(&window);
    MPI_Comm_free(&across);
}

static void *receive_in_thread(void *unused)
{
    receive_token();
    return unused;
}

/* Rank 0's only thread inside MPI was there before the request was started. */
static void requests_move_inside_an_older_call(void)
{
    static int values[LONG];
    pthread_t thread;
    MPI_Request request;
    context = "an older call";
    if (rank == 0)
        CHECK(pthread_create(&thread, NULL, receive_in_thread, NULL) == 0);
    usleep(rank == 0 ? 20000 : 40000);
    POST(MPI_Iallreduce(MPI_IN_PLACE, values, LONG, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    if (rank == 0)
        pthread_join(thread, NULL);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    sends_token();
}

static void *sum_again_and_again(void *comm)
{
    for (int i = 0; i < 600; i++) {
        int own[2] = {i, -i}, sums[2], count = 1 + (i % 3 == 0);
        MPI_Request requests[2];
        for (int k = 0; k < count; k++)
            POST(MPI_Iallreduce(&own[k], &sums[k], 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm, &requests[k]));
        while (count-- > 0) {
            CHECK(MPI_Wait(&requests[count], MPI_STATUS_IGNORE) == MPI_SUCCESS);
            CHECK(requests[count] == MPI_REQUEST_NULL && sums[count] == 2 * own[count]);
        }
    }
    return NULL;
}

/* The host's requests are used again, and so pass from thread to thread. */
static void threads_start_and_wait(void)
{
    enum { THREADS = 3 };
    MPI_Comm comms[THREADS];
    pthread_t threads[THREADS];
    context = "threads";
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, sum_again_and_again, &comms[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&comms[i]);
}

/* ---- Errors go to the handler of the request's own communicator, while the world's stays fatal. ---- */

static void truncate_on_rank_1(MPI_Comm comm, MPI_Request *request)
{
    static int values[2];
    POST(MPI_Ibcast(values, 2 - rank, MPI_INT, 0, comm, request));
}

static void errors_reach_their_communicator(void)
{
    MPI_Comm comm;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    context = "errors";
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    truncate_on_rank_1(comm, requests);
    CHECK(MPI_Wait(requests, MPI_STATUS_IGNORE) == (rank == 1 ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    POST(MPI_Ibarrier(comm, &requests[0]));
    truncate_on_rank_1(comm, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) == (rank == 1 ? MPI_ERR_IN_STATUS : MPI_SUCCESS));
    CHECK(rank == 0 || (statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE));
    POST(MPI_Ibarrier(comm, requests));
    CHECK(MPI_Wait(requests, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    MPI_Comm_free(&comm);
}

static void add(void *terms, void *sums, int *count, MPI_Datatype *type)
{
    (void)type;
    CHECK(is_threaded || pthread_equal(pthread_self(), main_thread));
    for (int i = 0; i < 2 * *count; i++)
        ((int *)sums)[i] += ((int *)terms)[i];
}

/* Below MPI_THREAD_MULTIPLE, only Open MPI moves a request on the program's own thread in every call. */
static void count_users_operation(int code)
{
    CHECK(code == MPI_SUCCESS);
#ifndef OPEN_MPI
    if (!is_threaded) {
        forwarded++;
        return;
    }
#endif
    posted++;
}

static void users_operations_keep_to_the_thread_level(void)
{
    static int values[LONG];
    MPI_Op op;
    MPI_Request request;
    context = "a user's operation";
    values[LONG - 1] = 1;
    MPI_Op_create(add, 1, &op);
    if (rank == 1)
        receive_token();
    count_users_operation(MPI_Iallreduce(MPI_IN_PLACE, values, LONG / 2, MPI_2INT, op, MPI_COMM_WORLD, &request));
    if (rank == 0) {
        MPI_Send(&rank, 1, MPI_INT, peer, 5, other);
        in_comm_split();
    }
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS && values[LONG - 1] == 2);
    if (rank == 1)
        in_comm_split();
    MPI_Op_free(&op);
}

static void handles_may_be_freed_in_flight(void)
{
    int own[2] = {rank, 5}, sums[2];
    MPI_Comm comm;
    MPI_Datatype pair;
    MPI_Op op;
    MPI_Request request;
    context = "freed handles";
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Op_create(add, 1, &op);
    if (rank == 0)
        receive_token();
    count_users_operation(MPI_Iallreduce(own, sums, 1, pair, op, comm, &request));
    MPI_Op_free(&op);
    MPI_Type_free(&pair);
    MPI_Comm_free(&comm);
    sends_token();
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    CHECK(op == MPI_OP_NULL && sums[0] == 1 && sums[1] == 10);
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    int level = strcmp(mode, "multiple") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(&argc, &argv, level, &provided);
    CHECK(provided == level);
    main_thread = pthread_self();
    is_threaded = level == MPI_THREAD_MULTIPLE || getenv("LMNGR_PROGRESS_THREAD");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    MPI_Comm_dup(MPI_COMM_WORLD, &other);
    requests_mix();
    requests_move_inside_calls();
    if (level == MPI_THREAD_MULTIPLE) {
        requests_move_inside_an_older_call();
        threads_start_and_wait();
    }
    users_operations_keep_to_the_thread_level();
    handles_may_be_freed_in_flight();
    errors_reach_their_communicator();
    if (rank == 0)
        printf("expect: ^lmngr: handled %d, forwarded %d$\n", posted, forwarded);
    MPI_Comm_free(&other);
    return MPI_Finalize();
}
