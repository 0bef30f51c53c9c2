/* Counts the instructions of a short message by stepping through them. */
#include "tests/verbs/job.h"

#ifdef __x86_64__
#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>
#include <x86intrin.h>

enum { TRAP_FLAG = 0x100, WARM_UP = 200, COUNTED = 16 };

extern const char __executable_start[], etext[]; /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static const char *const slow_calls[] = {"pthread_mutex_lock", "malloc",      "calloc", "free",
                                         "lmngr_block_at",     "lmngr_alloc", "syscall"};
static uintptr_t slow_entries[LMI_COUNT(slow_calls)], provider_entries[3];
static volatile size_t instructions, slow_steps;
static volatile bool in_provider;

/* What the device's driver does differs with the device, so it is left out. */
static void step(int signal, siginfo_t *info, void *context)
{
    (void)signal;
    (void)info;
    uintptr_t at = (uintptr_t)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    for (size_t i = 0; i < LMI_COUNT(provider_entries); i++)
        in_provider |= at == provider_entries[i];
    if (at >= (uintptr_t)__executable_start && at < (uintptr_t)etext)
        in_provider = false;
    if (in_provider)
        return;
    instructions++;
    slow_steps += *(const uint8_t *)at == 0xf0; /* the prefix of an atomic instruction */
    for (size_t i = 0; i < LMI_COUNT(slow_entries); i++)
        slow_steps += at == slow_entries[i];
}

__attribute__((noinline)) static void set_stepping(bool on)
{
    __writeeflags(on ? __readeflags() | TRAP_FLAG : __readeflags() & ~(unsigned long long)TRAP_FLAG);
}

static void prepare_stepping(void)
{
    const struct ibv_context_ops *ops = &inside()->rails[0].context->ops;
    provider_entries[0] = (uintptr_t)ops->post_send;
    provider_entries[1] = (uintptr_t)ops->poll_cq;
    provider_entries[2] = (uintptr_t)ops->post_srq_recv;
    for (size_t i = 0; i < LMI_COUNT(slow_calls); i++)
        slow_entries[i] = (uintptr_t)dlsym(RTLD_DEFAULT, slow_calls[i]);
    CHECK(sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, NULL) == 0);
}

static int ascending(const void *left, const void *right)
{
    return (*(const size_t *)left > *(const size_t *)right) - (*(const size_t *)left < *(const size_t *)right);
}

/* The service thread may come between, and take the completions or the lock. */
static size_t median(size_t *samples)
{
    qsort(samples, COUNTED, sizeof *samples, ascending);
    return samples[COUNTED / 2];
}

static void count_one(struct team *team, size_t *sending, size_t *receiving)
{
    uint64_t value = 7;
    const char *bytes;
    size_t len;
    lmcoll_message out = message_for(team, 1, &value, sizeof value), in = out;
    instructions = slow_steps = 0;
    set_stepping(true);
    lmngr_status status = bcol_verbs.send(&out);
    set_stepping(false);
    CHECK(status == LMNGR_OK);
    *sending = instructions;
    barrier();
    nap(2);
    do {
        instructions = 0;
        set_stepping(true);
        if ((status = bcol_verbs.peek(&in, &bytes, &len)) == LMNGR_OK) {
            in.done = len;
            status = bcol_verbs.release(&in);
        }
        set_stepping(false);
    } while (status == LMNGR_PENDING);
    CHECK(status == LMNGR_OK && in.done == sizeof value);
    *receiving = instructions;
}

static void a_short_message_is_cheap(void)
{
    struct team team;
    size_t sending[COUNTED], receiving[COUNTED], slow[COUNTED];
    uint64_t value;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    team_flags = LMCOLL_TEAM_WATCHED; /* so that no probe's completion is counted */
    start_team(&team);
    for (int i = 0; i < WARM_UP; i++)
        exchange(&team, !rank, !rank, sizeof value);
    prepare_stepping();
    for (size_t i = 0; i < COUNTED && rank == 0; i++) {
        count_one(&team, &sending[i], &receiving[i]);
        slow[i] = slow_steps;
    }
    for (size_t i = 0; i < COUNTED && rank == 1; i++) {
        CHECK(receive_from(&team, 0, &value, sizeof value) == LMNGR_OK);
        CHECK(send_to(&team, 0, &value, sizeof value) == LMNGR_OK);
        barrier();
    }
    if (rank == 0) {
        printf("  8 bytes take %zu instructions to send and %zu to receive, with %zu locks, atomics or slow calls\n",
               median(sending), median(receiving), median(slow));
        median(slow);
        CHECK(slow[0] == 0);
    }
    finish_team(&team);
}

const struct job_case cost_cases[] = {{"a short message is cheap", 2, a_short_message_is_cheap}, {0}};
#else
const struct job_case cost_cases[] = {{0}};
#endif
