/* An MPI program that also links liblmcoll. It makes a team through PMIx never, before MPI_Init, or between that and
 * MPI_Finalize. The team outlives MPI. */
#include "tests/coll/harness/cases.h"

#include <dlfcn.h>
#include <lmngr/pmix.h>
#include <mpi.h>

int main(int argc, char **argv)
{
    REQUIRE(argc == 2, "usage: pmix-beside-mpi never|before|between");
    REQUIRE(!dlopen("libpmix.so.2", RTLD_LAZY | RTLD_NOLOAD), "libpmix is loaded before anything asked for it");
    lmcoll_team *team = NULL;
    if (strcmp(argv[1], "before") == 0)
        MUST(lmcoll_team_create_pmix(NULL, &team));
    MPI_Init(NULL, NULL);
    if (strcmp(argv[1], "between") == 0)
        MUST(lmcoll_team_create_pmix(NULL, &team));

    int rank, size, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    REQUIRE(sum == size * (size - 1) / 2, "MPI's sum is %d", sum);
    MPI_Finalize();

    if (team) {
        run_each(team, rank, size, 1000, 1);
        MUST(lmcoll_team_destroy(team));
    }
    puts("agreed");
    return 0;
}
