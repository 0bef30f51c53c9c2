/* A module that is linked with MUMPS's serial stand-in for MPI. */
int MPI_Init(int *argc, char ***argv);
int MPI_Comm_rank(int comm, int *rank);

/* A tail call, which leaves no trace of its caller on the stack. */
int start(void)
{
    return MPI_Init(0, 0);
}

int own_rank(void)
{
    int rank = -1;
    MPI_Comm_rank(0, &rank);
    return rank;
}
