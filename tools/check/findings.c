/* What was found, and the watchdog that prints it if a step never ends. */
#include "tools/check/check.h"
#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>

enum { MOST_FAILURES = 20, NAP_MS = 100, RANK_0_FIRST_MS = 3000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards all of these */
static char current_step[256];
static const char *current_remedy;
static size_t waited_ms, limit;
static char *failures[MOST_FAILURES];
static size_t failure_count;
static char rules[8192];

static void add_failure(const char *what, const char *remedy)
{
    if (failure_count < MOST_FAILURES &&
        asprintf(&failures[failure_count], "FAILED: %s\n  Remedy: %s.\n", what, remedy) < 0)
        failures[failure_count] = NULL;
    failure_count++;
}

void failed(const char *remedy, const char *format, ...)
{
    char what[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    pthread_mutex_lock(&lock);
    add_failure(what, remedy);
    pthread_mutex_unlock(&lock);
}

void step(const char *remedy, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    pthread_mutex_lock(&lock);
    vsnprintf(current_step, sizeof current_step, format, args);
    current_remedy = remedy;
    waited_ms = 0;
    pthread_mutex_unlock(&lock);
    va_end(args);
}

static __attribute__((format(printf, 1, 2))) void add_rule(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    pthread_mutex_lock(&lock);
    if (*rules)
        strncat(rules, ",", sizeof rules - strlen(rules) - 1);
    vsnprintf(rules + strlen(rules), sizeof rules - strlen(rules), format, args);
    pthread_mutex_unlock(&lock);
    va_end(args);
}

void insist_on_forwarding(const char *function)
{
    add_rule("%s", function);
}

/* The rule reaches no further than what was timed. */
void suggest_forwarding(const char *function, const char *sizes)
{
    if (!is_crowded)
        add_rule("%s%s%s:nodes=%d", function, *sizes ? ":" : "", sizes, nodes);
}

static void print_findings(bool timed_everything)
{
    putchar('\n');
    for (size_t i = 0; i < lmi_min(failure_count, MOST_FAILURES); i++)
        fputs(failures[i] ? failures[i] : "FAILED: there was no memory to say what\n", stdout);
    if (failure_count > MOST_FAILURES)
        printf("And %zu more failures.\n", failure_count - MOST_FAILURES);
    if (failure_count == 0)
        puts("Nothing failed.");
    if (is_crowded)
        puts(
            "Ranks outnumber cores, so the times are the scheduler's and give no rule. Run it again with fewer ranks.");
    if (!timed_everything)
        puts("The check did not finish. Until it does, use:\nLMNGR_FORWARD=all");
    else
        printf("Use:\nLMNGR_FORWARD=%s\n", *rules ? rules : "auto");
    fflush(stdout);
}

int conclude(bool timed_everything)
{
    pthread_mutex_lock(&lock); /* for good, which stops the watchdog */
    if (rank != 0)
        return EXIT_SUCCESS; /* or the launcher might end rank 0 before it has spoken */
    print_findings(timed_everything);
    return failure_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* It counts naps and not the clock, so that a job may be suspended. Other ranks speak only if rank 0 cannot. */
static void *watch(void *unused)
{
    (void)unused;
    for (;; pthread_mutex_unlock(&lock)) {
        usleep(1000 * NAP_MS);
        pthread_mutex_lock(&lock);
        int own_rank = __atomic_load_n(&rank, __ATOMIC_RELAXED);
        if ((waited_ms += NAP_MS) <= limit + (own_rank > 0 ? RANK_0_FIRST_MS : 0))
            continue;
        char what[512];
        snprintf(what, sizeof what, "%s did not end within %zu s, which --timeout sets", current_step, limit / 1000);
        add_failure(what, current_remedy);
        if (own_rank > 0)
            printf("FAILED on rank %d: %s\n", own_rank, what);
        else
            print_findings(false);
        _exit(EXIT_FAILURE);
    }
}

void start_watchdog(size_t limit_ms)
{
    pthread_t thread;
    limit = limit_ms;
    int error = pthread_create(&thread, NULL, watch, NULL);
    if (error) {
        fprintf(stderr, "lmngr-check: cannot start a thread: %s; raise ulimit -u\n", strerror(error));
        exit(EXIT_FAILURE);
    }
    pthread_detach(thread);
}
