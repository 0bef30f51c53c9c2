/* Prints what becomes of an error that belongs to no communicator, or to one whose handler nobody chose. MPICH looks
 * for a handler that the program has chosen, so lmngr must have chosen none. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    int size, code;
    MPI_Comm early;
    MPI_Init(&argc, &argv);
    MPI_Comm_dup(MPI_COMM_WORLD, &early);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (argc > 1 && strcmp(argv[1], "duplicate") == 0)
        code = MPI_Send(&size, -1, MPI_INT, 0, 0, early);
    else
        code = MPI_Type_size(MPI_DATATYPE_NULL, &size);
    puts(code == MPI_SUCCESS ? "missed" : "returned");
    MPI_Comm_free(&early);
    return MPI_Finalize();
}
