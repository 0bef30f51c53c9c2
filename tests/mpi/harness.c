#include "tests/mpi/harness.h"

#include <dlfcn.h>
#include <stdarg.h>

int world_rank, world_size;
const char *program_path;
_Atomic long handled, forwarded;

static _Thread_local char context[256];
static const char *running = "";
static struct {
    const char *name;
    void (*run)(void);
} cases[128];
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

static bool has_report(void)
{
    const char *report = getenv("LMNGR_REPORT");
    return report && *report == '1';
}

void expect_output(const char *pattern)
{
    if (world_rank == 0 && has_report())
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

bool through_component(void)
{
    return setting("COMPONENT", 0);
}

bool host_always_moves_requests(void)
{
#ifdef OPEN_MPI
    return true;
#else
    return setting("THREADS", 0);
#endif
}

void count_and_start(enum form form, int code, MPI_Request *request)
{
    atomic_fetch_add(form == PERSISTENT && !through_component() ? &forwarded : &handled, 1);
    CHECK(code == MPI_SUCCESS);
    if (form == PERSISTENT)
        CHECK(MPI_Start(request) == MPI_SUCCESS);
}

void finish_call(enum form form, MPI_Request *request)
{
    if (form != BLOCKING)
        CHECK(MPI_Wait(request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    if (form == PERSISTENT)
        MPI_Request_free(request);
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

/* On rank 0, with no collective. */
static void find_most(const long own[2], long most[2])
{
    enum { TAG = 999 };
    memcpy(most, own, 2 * sizeof *own);
    if (world_rank > 0)
        MPI_Send(own, 2, MPI_LONG, 0, TAG, MPI_COMM_WORLD);
    for (int rank = 1; world_rank == 0 && rank < world_size; rank++) {
        long theirs[2];
        MPI_Recv(theirs, 2, MPI_LONG, rank, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 2; i++)
            most[i] = theirs[i] > most[i] ? theirs[i] : most[i];
    }
}

/* With the report off, calls take the paths that users run. lmngr then counts only those that it forwards. */
static int finish_without_report(void)
{
    uint64_t (*count_forwarded)(void) = (uint64_t(*)(void))dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded");
    CHECK(count_forwarded);
    MPI_Finalize();
    CHECK(setting("UNCOUNTED", 0) || count_forwarded() == (uint64_t)forwarded);
    if (world_rank == 0)
        puts("expect: ^all counted\nall counted");
    return 0;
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
    if (!has_report())
        return finish_without_report();
    /* The report gives the most that any rank has. Ours are final only after the callbacks of MPI_Finalize. */
    long before[] = {handled, forwarded}, most[2];
    find_most(before, most);
    MPI_Finalize();
    long all_handled = most[0] + handled - before[0], all_forwarded = most[1] + forwarded - before[1];
    if (setting("ALL_FORWARDED", 0)) {
        all_forwarded += all_handled;
        all_handled = 0;
    }
    char totals[64];
    snprintf(totals, sizeof totals, "^lmngr: handled %ld, forwarded %ld$", all_handled, all_forwarded);
    if (!setting("UNCOUNTED", 0))
        expect_output(totals);
    return 0;
}
