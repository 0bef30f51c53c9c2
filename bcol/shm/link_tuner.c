#include "bcol/shm/link_tuner.h"

#include "bcol/copy.h"

enum {
    /* Of up to 8, 16, 32, 64, 128 and 512 KiB, of up to 2 MiB, and of more. Gathers have as many again. */
    LENGTHS = 8,
    LAST_DOUBLING = 4,
    CLASSES = 2 * LENGTHS,
    /* A wish is an enum shm_transfer, and this bit while it is being tried. */
    IS_TRIAL = 8,
    WISH_BITS = 4,
    /* The first message of a way finds the caches as another way left them, and is not counted. */
    SAMPLES = 3,
    /* Nor need a sender have seen the wish by its next message. */
    MESSAGES_PER_TRIAL = SAMPLES + 2,
    /* Trials get rarer, but never stop: the machine's load and the buffers' pages change. */
    FIRST_TRIAL_AFTER = 3,
    SHORTEST_INTERVAL = 64,
    LONGEST_INTERVAL = 4096,
    /* Up to here a system call costs more than any copy. */
    SHORTEST_SINGLE_COPY = 16 * 1024,
    LONGEST_CHEAP_STAGING = 32 * 1024
};

#define ANY_TRIAL UINT64_C(0x8888888888888888)

struct shm_link_trials {
    unsigned messages; /* since the last choice */
    unsigned interval; /* the messages before the next trials; 0 before the first choice */
    uint8_t last, sampled[SHM_TRANSFERS];
    uint32_t costs[SHM_TRANSFERS][SAMPLES]; /* in nanoseconds for 64 KiB */
};

static unsigned class_of(const lmcoll_message *message, size_t len)
{
    size_t octave = (size_t)(63 - __builtin_clzll((len - 1) / BCOL_SHORT_BYTES | 1));
    size_t length = octave <= LAST_DOUBLING ? octave : lmi_min((octave + LAST_DOUBLING + 1) / 2, LENGTHS - 1);
    return (unsigned)length + (bcol_hints(message)->is_gathered ? LENGTHS : 0);
}

static unsigned wish_in(const struct shm_ack *ack, unsigned class)
{
    return atomic_load_explicit(&ack->wishes, memory_order_relaxed) >> WISH_BITS * class & ((1 << WISH_BITS) - 1);
}

static void set_wish(struct shm_ack *ack, unsigned class, unsigned wish)
{
    uint64_t change = (uint64_t)(wish_in(ack, class) ^ wish) << WISH_BITS * class;
    if (change != 0)
        atomic_store_explicit(&ack->wishes, atomic_load_explicit(&ack->wishes, memory_order_relaxed) ^ change,
                              memory_order_relaxed);
}

bool bcol_shm_follow_wish(struct shm_link *link, lmcoll_message *message)
{
    unsigned wish = wish_in(link->reader.ack, class_of(message, message->len)), transfer = wish % IS_TRIAL;
    if (transfer != SHM_AS_HINTED) {
        bcol_hints(message)->single_copy = transfer >= SHM_BY_PULL;
        bcol_hints(message)->via_memory = transfer == SHM_BY_MEMORY;
    }
    return wish & IS_TRIAL;
}

void bcol_shm_start_timing(struct shm_link *link)
{
    if (link->timing.started_ns == 0 && link->in.ack &&
        atomic_load_explicit(&link->in.ack->wishes, memory_order_relaxed) & ANY_TRIAL)
        link->timing.started_ns = lmi_now_ns();
}

void bcol_shm_note_line(struct shm_link *link, lmcoll_message *message, bool is_rendezvous)
{
    struct shm_timing *timing = &link->timing;
    struct bcol_message *hints = bcol_hints(message);
    const struct shm_stamp stamp = is_rendezvous ? link->in.next->rendezvous.stamp : link->in.next->staged.stamp;
    if (message->done == 0) {
        timing->may_be_helped = hints->sender_share > 0;
        if (wish_in(link->in.ack, class_of(message, message->sent_len)) % IS_TRIAL == SHM_BY_PULL)
            hints->sender_share = 0;
    }
    if (timing->started_ns == 0 || stamp.began_ns == 0)
        return;
    if (message->done == 0) {
        timing->started_ns = lmi_max(timing->started_ns, stamp.began_ns);
        timing->transfer = is_rendezvous ? (hints->sender_share > 0 ? SHM_BY_PUSH : SHM_BY_PULL)
                                         : (stamp.is_via_memory ? SHM_BY_MEMORY : SHM_BY_STAGING);
    }
    if (stamp.began_ns < timing->started_ns)
        timing->earlier_ns += lmi_min(timing->started_ns - stamp.began_ns, stamp.spent_ns);
}

/* Lists the ways that are worth a trial, and gives their number. */
static unsigned list_transfers(const struct shm_timing *timing, size_t len, uint8_t transfers[SHM_TRANSFERS])
{
    unsigned count = 0;
    transfers[count++] = SHM_BY_STAGING;
    if (BCOL_HAS_STREAMING)
        transfers[count++] = SHM_BY_MEMORY;
    if (len > SHORTEST_SINGLE_COPY)
        transfers[count++] = SHM_BY_PULL;
    if (len > SHORTEST_SINGLE_COPY && timing->may_be_helped)
        transfers[count++] = SHM_BY_PUSH;
    return count;
}

static size_t median(const uint32_t costs[SAMPLES])
{
    return lmi_max(lmi_min(costs[0], costs[1]), lmi_min(lmi_max(costs[0], costs[1]), costs[2]));
}

/* A way that the sender could not take, or took too late, has too few samples. */
static unsigned fastest(const struct shm_link_trials *trials)
{
    unsigned best = SHM_AS_HINTED;
    for (unsigned transfer = SHM_BY_STAGING; transfer < SHM_TRANSFERS; transfer++)
        if (trials->sampled[transfer] == SAMPLES &&
            (best == SHM_AS_HINTED || median(trials->costs[transfer]) < median(trials->costs[best])))
            best = transfer;
    return best;
}

static void take_sample(struct shm_link_trials *trials, const struct shm_timing *timing, size_t len)
{
    unsigned transfer = timing->transfer;
    uint64_t now_ns = lmi_now_ns(), spent_ns = lmi_min(now_ns - timing->started_ns + timing->earlier_ns, UINT32_MAX);
    /* The receiver does not see what a way costs the sender. Staging keeps a busy one from its other work and fills its
     * caches. It lets one that has nothing else to do leave the call early, where a rendezvous holds it to the end. */
    if (timing->may_be_helped ? transfer >= SHM_BY_PULL : transfer < SHM_BY_PULL && len > LONGEST_CHEAP_STAGING)
        spent_ns += spent_ns * 2 / 3;
    /* The sender's clock may be another time namespace's. */
    if (transfer == trials->last && trials->sampled[transfer] < SAMPLES && timing->started_ns < now_ns)
        trials->costs[transfer][trials->sampled[transfer]++] = (uint32_t)lmi_min(spent_ns * 65536 / len, UINT32_MAX);
    trials->last = (uint8_t)transfer;
}

void bcol_shm_end_timing(struct shm_link *link, const lmcoll_message *message)
{
    const struct shm_timing timing = link->timing;
    size_t len = message->sent_len;
    link->timing = (struct shm_timing){0};
    if (len <= BCOL_SHORT_BYTES || (!link->trials && !(link->trials = calloc(CLASSES, sizeof *link->trials))))
        return;
    unsigned class = class_of(message, len);
    struct shm_link_trials *trials = &link->trials[class];
    unsigned interval = trials->interval ? trials->interval : FIRST_TRIAL_AFTER;
    if (++trials->messages < interval)
        return;
    take_sample(trials, &timing, len);
    uint8_t transfers[SHM_TRANSFERS];
    unsigned turn = (trials->messages - interval) / MESSAGES_PER_TRIAL;
    if (turn < list_transfers(&timing, len, transfers)) {
        set_wish(link->in.ack, class, transfers[turn] | IS_TRIAL);
        return;
    }
    set_wish(link->in.ack, class, fastest(trials));
    *trials = (struct shm_link_trials){
        .interval = (unsigned)lmi_min(lmi_max(4 * trials->interval, SHORTEST_INTERVAL), LONGEST_INTERVAL)};
}
