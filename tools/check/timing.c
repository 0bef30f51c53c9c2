/* Checks each collective at each size, times it on both sides, and finds what is better left to the host. */
#include "tools/check/check.h"
#include <dlfcn.h>
#include <math.h>

enum { SMALLEST = 8, SIZE_STEP = 8, MOST_SIZES = 8, LARGEST_BUFFER = 16 << 20, BATCHES = 7, MOST_CALLS = 1000 };

#define BATCH_SECONDS 0.002
/* Less than this is noise, or not worth a rule. */
#define SLOWER_RATIO 1.1
#define SLOWER_SECONDS 0.1e-6

/* Of one call, over the batches. */
struct spread {
    double least, median, most;
};

enum outcome { RIGHT, WRONG, FORWARDED, ERROR };

static const char hang_remedy[] = "across nodes, try LMNGR_TRANSPORTS=shm,p2p, and keep it if that works; otherwise "
                                  "report this to lmngr's developers";

static uint64_t forwarded_calls(void)
{
    uint64_t (*count)(void) = (uint64_t(*)(void))dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded");
    return count ? count() : 0;
}

static const char *size_text(size_t bytes, char text[32])
{
    int shift = bytes % (1 << 20) == 0 ? 20 : bytes % 1024 == 0 ? 10 : 0;
    snprintf(text, 32, "%zu%s", bytes >> shift, shift == 20 ? "M" : shift ? "k" : "");
    return text;
}

static void report(enum outcome outcome, const char *what, int culprit, const char *words)
{
    if (outcome == WRONG)
        failed("leave it to the host, as the rule below does, and report this to lmngr's developers",
               "%s gave a wrong result on rank %d", what, culprit);
    else if (outcome == FORWARDED)
        failed("run it again with LMNGR_REPORT=1, which says why", "lmngr passed %s to the host MPI", what);
    else if (outcome == ERROR)
        failed(hang_remedy, "%s gave an error on rank %d: %s", what, culprit, words);
}

/* All ranks learn the worst outcome, and rank 0 the first rank that had it. */
static enum outcome agree(enum outcome own, int error, const char *what)
{
    char words[MPI_MAX_ERROR_STRING + LMI_ERROR_BYTES + 2] = "";
    struct {
        int outcome, rank;
    } mine = {(int)own, rank}, worst;
    host.Allreduce(&mine, &worst, 1, MPI_2INT, MPI_MAXLOC, MPI_COMM_WORLD);
    if (own == ERROR) {
        int len;
        MPI_Error_string(error, words, &len);
        snprintf(words + len, sizeof words - (size_t)len, "; %s", lmngr_last_error());
    }
    if (worst.outcome == ERROR)
        host.Bcast(words, sizeof words, MPI_CHAR, worst.rank, MPI_COMM_WORLD);
    report((enum outcome)worst.outcome, what, worst.rank, words);
    return (enum outcome)worst.outcome;
}

static enum outcome verify(struct call *call, const char *what)
{
    uint64_t forwarded = forwarded_calls();
    prepare_call(call);
    int error = run_call(&ours, call);
    return agree(error != MPI_SUCCESS             ? ERROR
                 : forwarded_calls() != forwarded ? FORWARDED
                 : is_right(call)                 ? RIGHT
                                                  : WRONG,
                 error, what);
}

/* The slowest rank's time for one call. */
static double time_batch(const struct side *side, const struct call *call, int calls, int *error)
{
    host.Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime(), slowest;
    for (int i = 0; i < calls && *error == MPI_SUCCESS; i++)
        *error = run_call(side, call);
    host.Allreduce(&(double){(MPI_Wtime() - began) / calls}, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return slowest;
}

static int ascending(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* Gives the seconds in batches that take turns: lmngr's, and then the host's. */
static enum outcome time_sides(const struct call *call, const char *what, struct spread seconds[2])
{
    const struct side *sides[] = {&ours, &host};
    double batches[2][BATCHES], longest = 0;
    int error = MPI_SUCCESS, any_error = 0;
    for (int batch = -1; batch < BATCHES && !any_error; batch++) {
        int calls = batch < 0 ? 1 : (int)fmin(MOST_CALLS, 1 + BATCH_SECONDS / longest);
        for (int side = 0; side < 2 && !any_error; side++) {
            double took = time_batch(sides[side], call, calls, &error);
            host.Allreduce(&(int){error != MPI_SUCCESS}, &any_error, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
            if (batch < 0)
                longest = fmax(longest, took);
            else
                batches[side][batch] = took;
        }
    }
    for (int side = 0; side < 2 && !any_error; side++) {
        qsort(batches[side], BATCHES, sizeof(double), ascending);
        seconds[side] = (struct spread){batches[side][0], batches[side][BATCHES / 2], batches[side][BATCHES - 1]};
    }
    return any_error ? agree(error == MPI_SUCCESS ? RIGHT : ERROR, error, what) : RIGHT;
}

/* By more than the batches of either side differ among themselves. */
static bool is_slower(const struct spread seconds[2])
{
    const struct spread *own = &seconds[0], *hosts = &seconds[1];
    double loss = own->median - hosts->median;
    return own->least > SLOWER_RATIO * hosts->most && loss > SLOWER_SECONDS &&
           loss > fmax(own->most - own->least, hosts->most - hosts->least);
}

static size_t size_at(size_t index)
{
    size_t bytes = SMALLEST;
    while (index-- > 0)
        bytes *= SIZE_STEP;
    return bytes;
}

/* A size stands for those from half of it to twice it, and for those up to the next size that was slower too. */
static void suggest_ranges(const char *name, const bool *slower, size_t count)
{
    for (size_t first = 0, end; first < count; first = end + 1) {
        char sizes[80], least[32], most[32];
        for (end = first; end < count && slower[end];)
            end++;
        if (end == first)
            continue;
        snprintf(sizes, sizeof sizes, "%s-%s", first ? size_text(size_at(first) / 2, least) : "0",
                 size_text(2 * size_at(end - 1), most));
        suggest_forwarding(name, sizes);
    }
}

/* Such a rule takes every size from lmngr, so the host must have won them all, up to long ones. */
static void suggest_whole(const struct call *call, const bool *slower, size_t count)
{
    enum { LONG_BYTES = 256 << 10 };
    if (!memchr(slower, false, count) && (!has_data(call->collective) || size_at(count - 1) >= LONG_BYTES))
        suggest_forwarding(function_name(call), "");
}

static size_t count_sizes(int collective, size_t largest)
{
    size_t count = 1;
    while (has_data(collective) && count < MOST_SIZES && size_at(count) <= largest &&
           size_at(count) * blocks_of(collective) <= LARGEST_BUFFER)
        count++;
    return count;
}

/* A loss counts only if it is there again when it is timed anew. */
static enum outcome time_size(const struct call *call, const char *what, char text[32], bool *slower)
{
    struct spread seconds[2] = {{0}};
    enum outcome outcome = time_sides(call, what, seconds);
    if (outcome == RIGHT && !is_crowded && is_slower(seconds) && (outcome = time_sides(call, what, seconds)) == RIGHT)
        *slower = is_slower(seconds);
    double own = seconds[0].median, hosts = seconds[1].median;
    snprintf(text, 32, "%.*f/%.*f", own < 1e-4, own * 1e6, hosts < 1e-4, hosts * 1e6);
    return outcome;
}

/* Non-blocking calls are only checked. What they are worth depends on the work that a program does meanwhile. */
static enum outcome check_collective(struct call *call, size_t largest)
{
    const char *name = function_name(call);
    bool slower[MOST_SIZES] = {false};
    char row[256], what[96], text[32];
    enum outcome outcome = RIGHT;
    size_t count = count_sizes(call->collective, largest);
    int used = snprintf(row, sizeof row, "%-21s", name);
    for (size_t i = 0; i < count && outcome == RIGHT; i++) {
        snprintf(what, sizeof what, has_data(call->collective) ? "%s of %s bytes" : "%s", name,
                 size_text(size_at(i), text));
        step(hang_remedy, "%s", what);
        call->count = (int)(size_at(i) / sizeof *call->in);
        call->root = i % 2 ? ranks - 1 : 0;
        if ((outcome = verify(call, what)) == RIGHT && !call->is_posted)
            outcome = time_size(call, what, text, &slower[i]);
        used += snprintf(row + used, sizeof row - (size_t)used, " %13.24s",
                         outcome != RIGHT  ? "FAILED"
                         : call->is_posted ? "right"
                                           : text);
    }
    if (rank == 0)
        puts(row);
    if (outcome == WRONG)
        insist_on_forwarding(name);
    else if (outcome == RIGHT && rules_take_sizes(call->collective))
        suggest_ranges(name, slower, count);
    else if (outcome == RIGHT)
        suggest_whole(call, slower, count);
    return outcome;
}

bool check_collectives(size_t largest)
{
    char text[32];
    size_t bytes = lmi_max(lmi_min(largest * (size_t)ranks, LARGEST_BUFFER), SMALLEST * (size_t)ranks);
    struct call call = {.in = allocate(bytes),
                        .out = allocate(bytes),
                        .counts = allocate((size_t)ranks * sizeof(int)),
                        .displs = allocate((size_t)ranks * sizeof(int))};
    if (rank == 0) {
        printf("\n%-21s", "us, lmngr/host");
        for (size_t i = 0; i < MOST_SIZES && size_at(i) <= largest; i++)
            printf(" %13s", size_text(size_at(i), text));
        putchar('\n');
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    bool goes_on = true;
    for (int function = 0; function < 2 * COLLECTIVES && goes_on; function++) {
        call.collective = function % COLLECTIVES;
        call.is_posted = function >= COLLECTIVES;
        goes_on = check_collective(&call, largest) < FORWARDED;
    }
    free(call.in);
    free(call.out);
    free(call.counts);
    free(call.displs);
    return goes_on;
}
