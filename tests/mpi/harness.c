#include "tests/mpi/harness.h"

#include <stdarg.h>

int world_rank, world_size;
const char *program_path;
_Atomic long handled, forwarded;

static _Thread_local char context[256];
static const char *running = "";
static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static size_t case_count;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void set_context(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
}

void fail(const char *file, int line, const char *text)
{
    fprintf(stderr, "FAILED %s on rank %d, %s:%d: %s [%s]\n", running, world_rank, file, line, text, context);
    _Exit(1);
}

void expect_output(const char *pattern)
{
    if (world_rank == 0)
        printf("expect: %s\n", pattern);
    fflush(stdout);
}

long setting(const char *name, long fallback)
{
    char variable[64];
    snprintf(variable, sizeof variable, "TEST_%s", name);
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 0) : fallback;
}

void *allocate(size_t bytes)
{
    void *memory = calloc(lmi_max(bytes, 1), 1);
    CHECK(memory);
    return memory;
}

long memory_status(const char *field)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    char line[256];
    long kib = -1;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kib = strtol(line + strlen(field) + 1, NULL, 10);
    fclose(status);
    CHECK(kib >= 0);
    return kib * 1024;
}

static void run_case(const char *name)
{
    size_t index = 0;
    while (index < case_count && strcmp(cases[index].name, name) != 0)
        index++;
    running = name;
    context[0] = '\0';
    CHECK(index < case_count);
    double start = MPI_Wtime();
    cases[index].run();
    if (world_rank == 0)
        printf("passed %s in %.2f s\n", name, MPI_Wtime() - start);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    int provided = MPI_THREAD_MULTIPLE;
    program_path = argv[0];
    if (setting("THREADS", 0))
        MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    else
        MPI_Init(&argc, &argv);
    CHECK(provided == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    for (int i = 1; i < argc; i++)
        run_case(argv[i]);
    MPI_Finalize();
    if (setting("ALL_FORWARDED", 0)) {
        forwarded += handled;
        handled = 0;
    }
    char totals[64];
    snprintf(totals, sizeof totals, "^lmngr: handled %ld, forwarded %ld$", handled, forwarded);
    if (!setting("UNCOUNTED", 0))
        expect_output(totals);
    return 0;
}
