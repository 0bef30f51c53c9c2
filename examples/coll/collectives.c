/* Blocking, non-blocking and persistent collectives among forked processes, with no MPI.
 *
 *     cc collectives.c $(pkg-config --cflags --libs lmcoll) -pthread && ./a.out
 */
#include <lmngr/coll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4, BOARD_BYTES = 1 << 20 };

/* Ranks first meet through an allgather of the program's own. Here it is a board that all of them have mapped. */
static struct board {
    pthread_barrier_t barrier;
    char bytes[BOARD_BYTES];
} * board;

static lmngr_status allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    (void)request;
    const int *rank = arg;
    if (len > BOARD_BYTES / RANKS)
        return LMNGR_ERR_LIMIT;
    memcpy(board->bytes + len * (size_t)*rank, send, len);
    pthread_barrier_wait(&board->barrier);
    memcpy(recv, board->bytes, RANKS * len);
    pthread_barrier_wait(&board->barrier);
    return LMNGR_OK;
}

static void check(lmngr_status status)
{
    if (status != LMNGR_OK) {
        fprintf(stderr, "%s\n", lmngr_last_error());
        exit(1);
    }
}

static void run(int rank)
{
    lmcoll_bootstrap bootstrap = {.struct_size = sizeof bootstrap, .arg = &rank, .allgather_start = allgather};
    lmcoll_team_params params = {.struct_size = sizeof params, .rank = rank, .size = RANKS, .bootstrap = &bootstrap};
    lmcoll_team *team;
    check(lmcoll_team_create(&params, &team));

    /* Blocking: rank 0 tells the others how many steps to take. */
    int steps = rank == 0 ? 3 : 0;
    check(lmcoll_bcast(team, &steps, sizeof steps, 0));

    /* Non-blocking: this one stays in flight while the steps begin. */
    int square = rank * rank, squares[RANKS];
    lmcoll_args gather = {.struct_size = sizeof gather,
                          .collective = LMCOLL_ALLGATHER,
                          .send = &square,
                          .recv = squares,
                          .count = 1,
                          .type = LMCOLL_INT32};
    lmcoll_request *gathering, *summing;
    check(lmcoll_post(team, &gather, &gathering));

    /* Persistent: described once, and started at every step. */
    double value = rank + 1;
    lmcoll_args sum = {.struct_size = sizeof sum,
                       .collective = LMCOLL_ALLREDUCE,
                       .send = LMCOLL_IN_PLACE,
                       .recv = &value,
                       .count = 1,
                       .type = LMCOLL_DOUBLE,
                       .op = LMCOLL_SUM};
    check(lmcoll_request_create(team, &sum, &summing));
    for (int step = 0; step < steps; step++) {
        check(lmcoll_request_start(summing));
        check(lmcoll_request_wait(summing));
    }

    check(lmcoll_request_wait(gathering));
    if (rank == RANKS - 1)
        printf("squares %d %d %d %d, and %g after %d sums\n", squares[0], squares[1], squares[2], squares[3], value,
               steps);
    check(lmcoll_request_free(gathering));
    check(lmcoll_request_free(summing));
    check(lmcoll_team_destroy(team));
}

int main(void)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return 1;
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, RANKS);
    for (int rank = 0; rank < RANKS; rank++) {
        if (fork() == 0) {
            run(rank);
            return 0;
        }
    }
    int succeeded = 0;
    for (int status; wait(&status) > 0;)
        succeeded += status == 0;
    return succeeded == RANKS ? 0 : 1;
}
