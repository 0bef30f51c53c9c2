/* Sums the ranks' numbers, and then does what its argument says. */
#include <dlfcn.h>
#include <link.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern const char large_bcast[] __asm__("MPI_Bcast_c") __attribute__((weak));
extern const char buffer_flush[] __asm__("MPI_Buffer_flush") __attribute__((weak));
extern const char barrier_init[] __asm__("MPI_Barrier_init") __attribute__((weak));

static void compare_probe(void *host, const char *way, const char *name, const void *found)
{
    if (!found != !dlsym(host, name))
        printf("%s is wrong about %s\n", way, name);
}

/* Functions of MPI 4.0 and 4.1, and an extension of Open MPI 4. */
static void compare_probes(int rank)
{
    static const char *const names[] = {"MPI_Bcast_c", "MPI_Barrier_init", "PMPI_Buffer_flush", "MPIX_Barrier_init"};
    Dl_info file;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_size"), &file);
    void *host = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        compare_probe(host, "dlsym", names[i], dlsym(RTLD_DEFAULT, names[i]));
    compare_probe(host, "a weak reference", "MPI_Bcast_c", large_bcast);
    compare_probe(host, "a weak reference", "MPI_Buffer_flush", buffer_flush);
    compare_probe(host, "a weak reference", "MPI_Barrier_init", barrier_init);
    /* MPICH leaves stdout unbuffered, where puts writes its newline apart and the ranks' lines run together. */
    printf("rank %d probed\n", rank);
}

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
        compare_probes(rank);
    fflush(stdout);
    if (strcmp(task, "late") == 0)
        keep_others_waiting(rank);
    if (strcmp(task, "abort") == 0)
        return rank == 1 ? MPI_Abort(MPI_COMM_WORLD, 5) : pause();
    return MPI_Finalize();
}
