/* Open MPI's op.h includes this header, which Open MPI does not install. It needs one macro, for code that we never
 * call. */
#define OMPI_INT_2_FINT(value) ((MPI_Fint)(value))
