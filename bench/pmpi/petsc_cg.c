/* Solves Poisson's equation on a square with PETSc, and prints the answer and the time of the solve.
 *
 *     mpirun -np 2 [lmngr-run] petsc-cg -ksp_type cg|pipecg [-side POINTS] [-solves COUNT]
 *
 * The smaller the grid, the more of the time goes to reductions, as on many ranks. */
#include <petscdmda.h>
#include <petscksp.h>

static PetscErrorCode fill_laplacian(DM grid, Mat matrix)
{
    DMDALocalInfo own;
    PetscCall(DMDAGetLocalInfo(grid, &own));
    for (PetscInt j = own.ys; j < own.ys + own.ym; j++)
        for (PetscInt i = own.xs; i < own.xs + own.xm; i++) {
            const MatStencil points[] = {{.i = i, .j = j},
                                         {.i = i - 1, .j = j},
                                         {.i = i + 1, .j = j},
                                         {.i = i, .j = j - 1},
                                         {.i = i, .j = j + 1}};
            for (int k = 0; k < 5; k++)
                if (points[k].i >= 0 && points[k].i < own.mx && points[k].j >= 0 && points[k].j < own.my)
                    PetscCall(MatSetValuesStencil(matrix, 1, points, 1, &points[k], &(PetscScalar){k == 0 ? 4 : -1},
                                                  INSERT_VALUES));
        }
    PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    return MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY);
}

static PetscErrorCode make_solver(Mat matrix, KSP *solver)
{
    PC preconditioner;
    PetscCall(KSPCreate(PETSC_COMM_WORLD, solver));
    PetscCall(KSPSetOperators(*solver, matrix, matrix));
    PetscCall(KSPSetType(*solver, KSPCG));
    PetscCall(KSPGetPC(*solver, &preconditioner));
    PetscCall(PCSetType(preconditioner, PCJACOBI));
    PetscCall(KSPSetTolerances(*solver, 1e-8, PETSC_DEFAULT, PETSC_DEFAULT, PETSC_DEFAULT));
    PetscCall(KSPSetErrorIfNotConverged(*solver, PETSC_TRUE));
    PetscCall(KSPSetFromOptions(*solver));
    return KSPSetUp(*solver);
}

static PetscErrorCode solve(KSP solver, Vec load, Vec solution, PetscInt solves)
{
    PetscCallMPI(MPI_Barrier(PETSC_COMM_WORLD));
    double start = MPI_Wtime();
    for (PetscInt i = 0; i < solves; i++)
        PetscCall(KSPSolve(solver, load, solution));
    double seconds = MPI_Wtime() - start;
    PetscInt iterations;
    PetscReal residual, norm;
    PetscCall(KSPGetIterationNumber(solver, &iterations));
    PetscCall(KSPGetResidualNorm(solver, &residual));
    PetscCall(VecNorm(solution, NORM_2, &norm));
    return PetscPrintf(PETSC_COMM_WORLD, "answer: %d iterations, residual %.6e, norm %.15e\nseconds: %.6f\n",
                       (int)iterations, (double)residual, (double)norm, seconds);
}

int main(int argc, char **argv)
{
    PetscInt side = 48, solves = 1;
    DM grid;
    Mat matrix;
    Vec load, solution;
    KSP solver;
    PetscCall(PetscInitialize(&argc, &argv, NULL, NULL));
    PetscCall(PetscOptionsGetInt(NULL, NULL, "-side", &side, NULL));
    PetscCall(PetscOptionsGetInt(NULL, NULL, "-solves", &solves, NULL));
    PetscCall(DMDACreate2d(PETSC_COMM_WORLD, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DMDA_STENCIL_STAR, side, side,
                           PETSC_DECIDE, PETSC_DECIDE, 1, 1, NULL, NULL, &grid));
    PetscCall(DMSetUp(grid));
    PetscCall(DMCreateMatrix(grid, &matrix));
    PetscCall(fill_laplacian(grid, matrix));
    PetscCall(MatCreateVecs(matrix, &solution, &load));
    PetscCall(VecSet(load, 1));
    PetscCall(make_solver(matrix, &solver));
    PetscCall(solve(solver, load, solution, solves));
    PetscCall(KSPDestroy(&solver));
    PetscCall(VecDestroy(&solution));
    PetscCall(VecDestroy(&load));
    PetscCall(MatDestroy(&matrix));
    PetscCall(DMDestroy(&grid));
    return PetscFinalize();
}
