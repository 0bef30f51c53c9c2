/* Watches. The monitor only marks them; hooks run on a second thread, where they are free to release memory. */
#include "lmngr/core/fork.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/releases.h"
#include "lmngr/rcache/spans.h"
#include <lmngr/rcache.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct lmngr_watch {
    struct lmi_alarm alarm;
    struct lmi_span span;
    lmngr_release_hook hook;
    void *arg;
    lmngr_watch *next;
    bool listed, closing;
};

static struct {
    pthread_mutex_t lock; /* guards all of this and the list's fields; never held across a hook */
    pthread_cond_t unlisted;
    lmngr_watch *watches; /* those with hooks; only the thread takes one off */
    pid_t pid;            /* of the process whose thread runs, or 0 */
    bool unloading;
    pthread_t thread;
    sem_t bell;
} teller = {.lock = PTHREAD_MUTEX_INITIALIZER, .unlisted = PTHREAD_COND_INITIALIZER};

static void tell(lmngr_watch *watch)
{
    struct lmi_release releases[LMI_ALARM_DEPTH];
    size_t count = lmi_alarm_take(&watch->alarm, releases);
    for (size_t i = 0; i < count; i++)
        watch->hook(watch->arg, (void *)releases[i].start, releases[i].end - releases[i].start);
}

static void unlist(lmngr_watch *watch)
{
    lmngr_watch **link = &teller.watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    watch->listed = false;
    pthread_cond_broadcast(&teller.unlisted);
}

static void *serve(void *unused)
{
    pthread_setname_np(pthread_self(), "lmngr-hooks");
    for (bool last_round = false; !last_round;) {
        sem_wait(&teller.bell);
        pthread_mutex_lock(&teller.lock);
        last_round = teller.unloading;
        for (lmngr_watch *watch = teller.watches, *next; watch; watch = next) {
            bool closing = watch->closing || last_round;
            pthread_mutex_unlock(&teller.lock);
            tell(watch);
            pthread_mutex_lock(&teller.lock);
            next = watch->next;
            if (closing)
                unlist(watch);
        }
        pthread_mutex_unlock(&teller.lock);
    }
    return unused;
}

static void forget_in_child(void)
{
    pthread_mutex_init(&teller.lock, NULL);
    pthread_cond_init(&teller.unlisted, NULL);
    teller.watches = NULL;
    teller.pid = 0;
}

LMI_ON_FORK(LMI_FORK_LEAVES, NULL, NULL, forget_in_child)

static lmngr_status start_teller(void)
{
    int error = 0;
    pthread_mutex_lock(&teller.lock);
    if (!teller.pid) {
        sem_init(&teller.bell, 0, 0);
        error = lmi_start_thread(&teller.thread, serve, NULL);
        teller.pid = error ? 0 : getpid();
    }
    pthread_mutex_unlock(&teller.lock);
    return error ? LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start the thread for hooks: %s", strerror(error)) : LMNGR_OK;
}

static bool in_hook(void)
{
    pthread_mutex_lock(&teller.lock);
    bool inside = teller.pid && pthread_equal(teller.thread, pthread_self());
    pthread_mutex_unlock(&teller.lock);
    return inside;
}

__attribute__((destructor)) static void stop_at_unload(void)
{
    pthread_mutex_lock(&teller.lock);
    teller.unloading = true;
    bool running = teller.pid == getpid();
    pthread_mutex_unlock(&teller.lock);
    if (running && !in_hook()) {
        sem_post(&teller.bell);
        pthread_join(teller.thread, NULL);
    }
}

static void start_telling(lmngr_watch *watch)
{
    pthread_mutex_lock(&teller.lock);
    watch->listed = !teller.unloading;
    if (watch->listed) {
        watch->next = teller.watches;
        teller.watches = watch;
    }
    pthread_mutex_unlock(&teller.lock);
    sem_post(&teller.bell);
}

static void finish_telling(lmngr_watch *watch)
{
    pthread_mutex_lock(&teller.lock);
    watch->closing = true;
    sem_post(&teller.bell);
    while (watch->listed)
        pthread_cond_wait(&teller.unlisted, &teller.lock);
    pthread_mutex_unlock(&teller.lock);
}

static lmngr_status refuse(const void *addr, enum lmi_verdict verdict)
{
    static const char *const reasons[LMI_VERDICTS] = {
        [LMI_NO_MONITOR] =
            ("there is no monitor; it needs LMNGR_MONITOR=1, Linux 5.15 (6.10 on Arm), leave to call userfaultfd, "
             "and liblmngr linked with the program or preloaded (or else LMNGR_MONITOR_LATE=1)"),
        [LMI_NOT_PRIVATE] =
            "it is a shared or file mapping, or PROT_NONE; only private anonymous memory can be watched",
        [LMI_OTHER_OWNER] = "another userfaultfd has it",
        [LMI_WATCH_FAILED] = "the kernel refused; mount /proc, or raise vm.max_map_count"};
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "cannot watch the memory at %p: %s", addr, reasons[verdict]);
}

static enum lmi_verdict arm(lmngr_watch *watch)
{
    enum { PATIENCE_NS = 1000000000 };
    struct lmi_range *range = &watch->alarm.range, mappings;
    enum lmi_verdict verdict = lmi_span_check(range->start, range->end, &mappings);
    if (verdict != LMI_WATCHED)
        return verdict;
    if (!lmi_monitor_acquire())
        return LMI_NO_MONITOR;
    lmi_monitor_await_quiet(PATIENCE_NS); /* or an earlier mapping's release could be taken for this one's */
    lmi_alarm_set(&watch->alarm);
    verdict = lmi_span_add(&watch->span, range, range, &mappings);
    if (verdict != LMI_WATCHED) {
        lmi_alarm_cancel(&watch->alarm);
        lmi_monitor_release();
    }
    return verdict;
}

static lmngr_status check_watchable(const void *addr, size_t len)
{
    bool monitor_wanted = false;
    lmngr_status status = lmi_check_range(addr, len);
    if (status == LMNGR_OK)
        status = lmi_check_mapped((uintptr_t)addr, (uintptr_t)addr + len);
    if (status == LMNGR_OK)
        status = lmi_monitor_wanted(&monitor_wanted);
    return status == LMNGR_OK && !monitor_wanted ? refuse(addr, LMI_NO_MONITOR) : status;
}

lmngr_status lmngr_watch_create(const void *addr, size_t len, lmngr_release_hook hook, void *arg, lmngr_watch **watch)
{
    if (!watch)
        return LMI_FAIL(LMNGR_ERR_ARG, "the place for the new watch is NULL");
    lmngr_status status = check_watchable(addr, len);
    if (status == LMNGR_OK && hook)
        status = start_teller();
    if (status != LMNGR_OK)
        return status;
    lmngr_watch *made = calloc(1, sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a watch");
    made->alarm.range.start = (uintptr_t)addr;
    made->alarm.range.end = (uintptr_t)addr + len;
    made->alarm.bell = hook ? &teller.bell : NULL;
    made->hook = hook;
    made->arg = arg;
    enum lmi_verdict verdict = arm(made);
    if (verdict != LMI_WATCHED) {
        free(made);
        return refuse(addr, verdict);
    }
    *watch = made; /* first, since the hook may look for it */
    if (hook)
        start_telling(made);
    return LMNGR_OK;
}

static bool inherited(const lmngr_watch *watch)
{
    return watch->span.epoch != lmi_fork_epoch();
}

bool lmngr_watch_released(lmngr_watch *watch)
{
    lmi_releases_settle();
    return watch && (atomic_load(&watch->alarm.rang) || inherited(watch));
}

lmngr_status lmngr_watch_destroy(lmngr_watch *watch)
{
    if (!watch)
        return LMI_FAIL(LMNGR_ERR_ARG, "the watch is NULL");
    if (!inherited(watch)) {
        if (watch->hook && in_hook())
            return LMI_FAIL(LMNGR_ERR_STATE, "a hook cannot destroy a watch that has a hook; do it on another thread");
        lmi_alarm_cancel(&watch->alarm);
        if (watch->hook)
            finish_telling(watch);
        lmi_span_remove(&watch->span);
        lmi_monitor_release();
    }
    free(watch);
    return LMNGR_OK;
}
