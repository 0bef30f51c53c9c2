#include "bench.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

int rank, ranks;

void quit(int status, const char *format, ...)
{
    if (rank == 0) {
        va_list args;
        va_start(args, format);
        fflush(stdout);
        fputs("lmcoll-bench: ", stderr);
        vfprintf(stderr, format, args);
        fputc('\n', stderr);
        va_end(args);
    }
    MPI_Finalize();
    exit(status);
}

bool on_any_rank(bool condition)
{
    int mine = condition, any = 0;
    host.Allreduce(&mine, &any, 1, MPI_INT, MPI_LOR, host.world);
    return any;
}

int main(int argc, char **argv)
{
    if (answer_help(argc, argv))
        return EXIT_SUCCESS;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct options options = parse_options(argc, argv);
    if (ranks < 2)
        quit(EXIT_USAGE, "needs at least 2 ranks; start it as: mpirun -np 2 %s ...", argv[0]);
    sides_open(&options);
    static int (*const commands[])(const struct options *) = {
        [COMMAND_COMPARE] = run_comparison, [COMMAND_FLOOR] = run_floor, [COMMAND_NATIVE] = run_native,
        [COMMAND_DERIVE] = run_derive,      [COMMAND_HALO] = run_halo,   [COMMAND_IN_FLIGHT] = run_in_flight};
    int status = commands[options.command](&options);
    sides_close();
    MPI_Finalize();
    return status;
}
