/* Teams with no callbacks to write and no MPI to link, under any launcher that speaks PMIx: Open MPI's mpirun,
 * prterun, or srun --mpi=pmix.
 *
 *     lmcoll_team *team;
 *     if (lmcoll_team_create_pmix(NULL, &team) != LMNGR_OK)
 *         fprintf(stderr, "%s\n", lmngr_last_error());
 */
#ifndef LMNGR_PMIX_H
#define LMNGR_PMIX_H

#include <lmngr/coll.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Makes a team of all the job's processes, in the launcher's order; lmcoll_team_query() gives the rank and the size.
 *  Every process calls it, and either all succeed or all fail. `params` may be NULL. Otherwise it leaves rank, size and
 *  bootstrap zero.
 *
 *  The first call loads libpmix, or shares the one that an MPI has loaded, and keeps it initialised until exit().
 *  @retval LMNGR_ERR_UNSUPPORTED No such launcher started the process, or this build or this machine lacks PMIx. */
LMNGR_API lmngr_status lmcoll_team_create_pmix(const lmcoll_team_params *params, lmcoll_team **team);

#define LMCOLL_NO_COLOR (-1)

/** Makes a subteam for each color, as MPI_Comm_split() does. It is a collective on `parent`, which may be any team.
 *  Members are ordered by key, and then by their rank in the parent. A color is from 0 up, or else LMCOLL_NO_COLOR,
 *  which sets *team to NULL. The members of a subteam all succeed or all fail.
 *  @retval LMNGR_ERR_ARG Some rank gave a bad color or no place for the team. All get this. */
LMNGR_API lmngr_status lmcoll_team_split(lmcoll_team *parent, int color, int key, lmcoll_team **team);

#ifdef __cplusplus
}
#endif
#endif
