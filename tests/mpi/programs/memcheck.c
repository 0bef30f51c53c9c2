/* Run under valgrind: what a rank receives counts as defined, whichever process copied it. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <valgrind/memcheck.h>

enum { BYTES = 600000, RANKS = 2, ROUNDS = 12 };

int main(void)
{
    MPI_Init(NULL, NULL);
    int rank, undefined = !RUNNING_ON_VALGRIND;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *sent = calloc(RANKS, BYTES);
    for (int round = 0; round < ROUNDS; round++) {
        char *received = malloc((size_t)RANKS * BYTES);
        if (round % 3 == 0)
            MPI_Gather(sent, BYTES, MPI_CHAR, received, BYTES, MPI_CHAR, 0, MPI_COMM_WORLD);
        else if (round % 3 == 1)
            MPI_Alltoall(sent, BYTES, MPI_CHAR, received, BYTES, MPI_CHAR, MPI_COMM_WORLD);
        else
            MPI_Allreduce(sent, received, RANKS * BYTES, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
        if (rank == 0 || round % 3 != 0)
            undefined += VALGRIND_CHECK_MEM_IS_DEFINED(received, RANKS * BYTES) != 0;
        free(received);
    }
    free(sent);
    MPI_Finalize();
    if (undefined)
        fprintf(stderr, "rank %d: %d results were undefined\n", rank, undefined);
    return undefined != 0;
}
