#include "bench/memory/bench.h"

#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct crew {
    pthread_barrier_t start, finish;
    size_t threads;
    atomic_size_t awake;
    const struct bench_case *job; /* NULL sends them home */
    size_t count;
    struct worker *workers;
};

struct worker {
    struct crew *crew;
    pthread_t thread;
    size_t index;
    uint64_t began, ended;
};

static void fail(const char *message)
{
    fprintf(stderr, "lmngr-bench: %s\n", message);
    exit(EXIT_FAILURE);
}

void bench_check(lmngr_status status)
{
    if (status != LMNGR_OK)
        fail(lmngr_last_error());
}

void *bench_calloc(size_t count, size_t size)
{
    void *memory = calloc(lmi_max(count, 1), size);
    if (!memory)
        fail("out of memory");
    return memory;
}

static void take_own_cpu(size_t index)
{
    cpu_set_t allowed, mine;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    size_t skip = index % (size_t)CPU_COUNT(&allowed), cpu = 0;
    while (!CPU_ISSET(cpu, &allowed) || skip-- > 0)
        cpu++;
    CPU_ZERO(&mine);
    CPU_SET(cpu, &mine);
    sched_setaffinity(0, sizeof mine, &mine);
}

static void *work(void *arg)
{
    struct worker *self = arg;
    struct crew *crew = self->crew;
    if (crew->threads > 1)
        take_own_cpu(self->index);
    while (pthread_barrier_wait(&crew->start), crew->job) {
        /* A barrier wakes threads too far apart for them to contend. */
        for (crew->awake++; crew->awake < crew->threads;)
            sched_yield();
        self->began = lmi_now_ns();
        crew->job->run(crew->job->arg, self->index, crew->count);
        self->ended = lmi_now_ns();
        pthread_barrier_wait(&crew->finish);
    }
    return NULL;
}

/* From the first thread's start to the last one's end. */
static double time_once(struct crew *crew, const struct bench_case *job, size_t count)
{
    crew->job = job;
    crew->count = count;
    crew->awake = 0;
    pthread_barrier_wait(&crew->start);
    pthread_barrier_wait(&crew->finish);
    uint64_t began = UINT64_MAX, ended = 0;
    for (size_t i = 0; i < crew->threads; i++) {
        began = lmi_min(began, crew->workers[i].began);
        ended = lmi_max(ended, crew->workers[i].ended);
    }
    return (double)(ended - began);
}

/* How many operations fill a round. */
static size_t calibrate(struct crew *crew, const struct bench_case *job, double round_ns)
{
    if (job->warm_up)
        time_once(crew, job, job->warm_up);
    size_t count = 1;
    double ns = time_once(crew, job, count);
    for (ns = ns > 10 * round_ns ? ns : time_once(crew, job, count); ns < round_ns / 4;)
        ns = time_once(crew, job, count *= 4);
    return lmi_max(1, (size_t)((double)count * round_ns / ns));
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void measure(struct crew *crew, const struct bench_settings *settings, struct bench_case *cases, size_t count)
{
    size_t rounds = settings->rounds, *operations = bench_calloc(count, sizeof *operations);
    double *times = bench_calloc(count * rounds, sizeof *times);
    for (size_t i = 0; i < count; i++)
        operations[i] = calibrate(crew, &cases[i], (double)settings->round_ms * 1e6);
    for (size_t round = 0; round < rounds; round++)
        for (size_t i = 0; i < count; i++)
            times[i * rounds + round] = time_once(crew, &cases[i], operations[i]) / (double)operations[i];
    for (size_t i = 0; i < count; i++) {
        qsort(&times[i * rounds], rounds, sizeof *times, ascending);
        cases[i].ns = times[i * rounds + rounds / 2];
    }
    free(times);
    free(operations);
}

void bench_compare(const struct bench_settings *settings, size_t threads, struct bench_case *cases, size_t count)
{
    struct crew crew = {.threads = threads, .workers = bench_calloc(threads, sizeof *crew.workers)};
    pthread_barrier_init(&crew.start, NULL, (unsigned)threads + 1);
    pthread_barrier_init(&crew.finish, NULL, (unsigned)threads + 1);
    for (size_t i = 0; i < threads; i++) {
        crew.workers[i] = (struct worker){.crew = &crew, .index = i};
        if (pthread_create(&crew.workers[i].thread, NULL, work, &crew.workers[i]) != 0)
            fail("cannot start so many threads");
    }
    measure(&crew, settings, cases, count);
    crew.job = NULL;
    pthread_barrier_wait(&crew.start);
    for (size_t i = 0; i < threads; i++)
        pthread_join(crew.workers[i].thread, NULL);
    pthread_barrier_destroy(&crew.start);
    pthread_barrier_destroy(&crew.finish);
    free(crew.workers);
}

void bench_report(const struct bench_settings *settings, const char *title, size_t threads,
                  const struct bench_case *cases, size_t count)
{
    if (!settings->csv)
        printf("\n%s, %zu thread%s\n", title, threads, threads == 1 ? "" : "s");
    for (size_t i = 0; i < count; i++) {
        double ns = cases[i].ns, ratio = ns / cases[0].ns, scale = ns < 1e4 ? 1 : ns < 1e7 ? 1e3 : 1e6;
        if (settings->csv)
            printf("\"%s\",%zu,\"%s\",%.2f,ns,%.3f\n", title, threads, cases[i].name, ns, ratio);
        else
            printf("  %-44s %9.1f %s %8.2fx\n", cases[i].name, ns / scale,
                   ns < 1e4   ? "ns"
                   : ns < 1e7 ? "us"
                              : "ms",
                   ratio);
    }
    fflush(stdout);
}

void bench_figure(const struct bench_settings *settings, const char *title, double value, const char *unit)
{
    if (settings->csv)
        printf("\"%s\",,,%.2f,%s,\n", title, value, unit);
    else
        printf("\n%s: %.1f %s\n", title, value, unit);
}

void bench_note(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fflush(stdout);
    fputs("lmngr-bench: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
}
