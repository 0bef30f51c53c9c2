// C++ types, and MPI started and finished by a static object: 3 calls in all.
#include <complex>
#include <cstdlib>
#include <mpi.h>
#include <vector>

static struct Environment {
    Environment()
    {
        MPI_Init(nullptr, nullptr);
    }
    ~Environment()
    {
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Finalize();
    }
} environment;

int main()
{
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    std::vector<std::complex<double>> numbers(1000, {1, rank + 1.0});
    MPI_Allreduce(MPI_IN_PLACE, numbers.data(), 1000, MPI_CXX_DOUBLE_COMPLEX, MPI_PROD, MPI_COMM_WORLD);
    bool mine = rank == 1, any = false;
    MPI_Allreduce(&mine, &any, 1, MPI_CXX_BOOL, MPI_LOR, MPI_COMM_WORLD);
    return any && numbers.back() == std::complex<double>(-1, 3) ? EXIT_SUCCESS : EXIT_FAILURE;
}
