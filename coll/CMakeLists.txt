add_subdirectory(mpi)
