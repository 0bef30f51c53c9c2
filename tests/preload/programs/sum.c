/* Sums the ranks' numbers, and then does what its argument says. */
#include <dlfcn.h>
#include <link.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern const char large_bcast[] __asm__("MPI_Bcast_c") __attribute__((weak));

static int count_mpi(struct dl_phdr_info *library, size_t size, void *count)
{
    (void)size;
    *(int *)count += strncmp(basename(library->dlpi_name), "libmpi", strlen("libmpi")) == 0;
    return 0;
}

static void list_libraries(void)
{
    int count = 0;
    Dl_info host;
    dl_iterate_phdr(count_mpi, &count);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_size"), &host);
    printf("libraries: %d %s\n", count, host.dli_fname);
}

/* As a job whose first rank writes a checkpoint now and then. */
static void keep_others_waiting(int rank)
{
    for (int step = 0; step < 6; step++) {
        if (rank == 0)
            usleep(150000);
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    const char *task = argc > 1 ? argv[1] : "";
    int rank, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&(int){rank + 1}, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("sum %d\n", sum);
    if (rank == 0 && strcmp(task, "list") == 0)
        list_libraries();
    if (strcmp(task, "probe") == 0)
        printf("large counts: weak %s, dlsym %s\n", large_bcast ? "yes" : "no",
               dlsym(RTLD_DEFAULT, "MPI_Bcast_c") ? "yes" : "no");
    fflush(stdout);
    if (strcmp(task, "late") == 0)
        keep_others_waiting(rank);
    if (strcmp(task, "abort") == 0)
        return rank == 1 ? MPI_Abort(MPI_COMM_WORLD, 5) : pause();
    return MPI_Finalize();
}
