/* A team of the processes that a launcher started, and two subteams, with no MPI.
 *
 *     cc launched.c $(pkg-config --cflags --libs lmcoll)
 *     mpirun -np 4 ./a.out        or        srun --mpi=pmix -n 4 ./a.out
 */
#include <lmngr/pmix.h>
#include <stdio.h>
#include <stdlib.h>

static void check(lmngr_status status)
{
    if (status != LMNGR_OK) {
        fprintf(stderr, "%s\n", lmngr_last_error());
        exit(1);
    }
}

int main(void)
{
    lmcoll_team *world, *half;
    lmcoll_team_info info = {.struct_size = sizeof info};
    check(lmcoll_team_create_pmix(NULL, &world));
    check(lmcoll_team_query(world, &info));
    check(lmcoll_team_split(world, info.rank % 2, 0, &half));

    int sum, half_sum;
    check(lmcoll_allreduce(world, &info.rank, &sum, 1, LMCOLL_INT32, LMCOLL_SUM));
    check(lmcoll_allreduce(half, &info.rank, &half_sum, 1, LMCOLL_INT32, LMCOLL_SUM));
    if (info.rank == 0)
        printf("%d ranks sum to %d, and the even ones to %d\n", info.size, sum, half_sum);

    check(lmcoll_team_destroy(half));
    check(lmcoll_team_destroy(world));
    return 0;
}
