#include "bcol/shm/tuner.h"

#include "bcol/copy.h"

enum {
    /* Of up to 8, 16, 32, 64, 128 and 512 KiB, of up to 2 MiB, and of more. */
    CLASSES = 8,
    LAST_DOUBLING = 4,
    /* A wish is an enum shm_transfer, and this bit while it is being tried. */
    IS_TRIAL = 8,
    WISH_BITS = 4,
    /* Longer messages are less noisy, and dearer to try. */
    MOST_SAMPLES = 3,
    FEW_SAMPLES = 2,
    FEW_SAMPLES_FROM = 64 * 1024,
    LONGER_THAN_CACHES = 1 << 20,
    /* A sender may be a whole ring ahead of a wish, or unable to follow it. */
    MOST_ROUNDS_PER_WAY = 40,
    /* Trials get rarer, but never stop: the machine's load and the buffers' pages change. */
    FIRST_INTERVAL = 2,
    SHORTEST_INTERVAL = 64,
    LONGEST_INTERVAL = 1024,
    /* Up to here a system call costs more than any copy. */
    SHORTEST_SINGLE_COPY = 8 * 1024,
    USUAL_SINGLE_COPY_FROM = 32 * 1024,
    /* A gather's senders would write by system call, which costs more than reading. */
    GATHER_SINGLE_COPY_FROM = 128 * 1024,
    GATHERS_WORD = 4
};

#define ANY_TRIAL UINT32_C(0x88888888)

/* Costs are in nanoseconds for 64 KiB. */
struct trials {
    uint16_t rounds, interval; /* since the last trials began, and from then to the next; at first both 0 */
    uint8_t rounds_of_way;     /* since the wish changed */
    uint8_t last;              /* the way of the last message */
    bool can_push;             /* some message has not been an operand, which is folded as it comes */
    uint8_t best;              /* in these trials so far */
    uint8_t sampled;           /* of the way that is being tried */
    uint32_t samples[MOST_SAMPLES];
    uint32_t costs[SHM_TRANSFERS]; /* 0 until known */
};

/* A timed message, until the next one says when its sender's round ended. */
struct sample {
    struct trials *trials; /* NULL if there is none */
    size_t len;
    uint64_t sent_ns, started_ns, ended_ns, staged_earlier_ns;
};

/* The receiver's state. Only a round's first long message is counted and timed. */
struct shm_tuner {
    uint64_t round_began_ns; /* 0 unless the round may have a trial */
    bool round_is_counted;
    struct sample sample;
    struct trials *trials[SHM_WISH_WORDS]; /* each by class */
};

static bool is_tuned(const struct shm_link *link)
{
    return link->port->endpoint->copying == BCOL_COPY_AUTO;
}

/* A collective shares a word with its form that has counts. Tagged messages, which name none, have word 0. */
static unsigned word_of(const lmcoll_message *message)
{
    static const uint8_t words[BCOL_COLLECTIVE_COUNT] = {[LMCOLL_NEIGHBOR_ALLTOALLV] = 0,
                                                         [LMCOLL_BCAST] = 1,
                                                         [LMCOLL_REDUCE] = 2,
                                                         [LMCOLL_ALLREDUCE] = 3,
                                                         [LMCOLL_GATHER] = GATHERS_WORD,
                                                         [LMCOLL_GATHERV] = GATHERS_WORD,
                                                         [LMCOLL_SCATTER] = 5,
                                                         [LMCOLL_SCATTERV] = 5,
                                                         [LMCOLL_ALLGATHER] = 6,
                                                         [LMCOLL_ALLGATHERV] = 6,
                                                         [LMCOLL_ALLTOALL] = 7,
                                                         [LMCOLL_ALLTOALLV] = 7,
                                                         [LMCOLL_REDUCE_SCATTER] = 8,
                                                         [LMCOLL_REDUCE_SCATTER_BLOCK] = 8,
                                                         [LMCOLL_SCAN] = 9,
                                                         [LMCOLL_EXSCAN] = 10};
    return words[bcol_hints(message)->collective];
}

static unsigned class_of(const lmcoll_message *message, size_t len)
{
    len = lmi_max(len, bcol_hints(message)->whole_len);
    size_t octave = (size_t)(63 - __builtin_clzll((len - 1) / BCOL_SHORT_BYTES | 1));
    return (unsigned)(octave <= LAST_DOUBLING ? octave : lmi_min((octave + LAST_DOUBLING + 1) / 2, CLASSES - 1));
}

static _Atomic uint32_t *wishes_for(struct shm_ack *ack, const lmcoll_message *message)
{
    return &((struct shm_wishes *)(void *)(ack + 1))->words[word_of(message)];
}

static unsigned wish_in(const _Atomic uint32_t *wishes, unsigned class)
{
    return atomic_load_explicit(wishes, memory_order_relaxed) >> WISH_BITS * class & ((1 << WISH_BITS) - 1);
}

static void set_wish(_Atomic uint32_t *wishes, unsigned class, unsigned wish)
{
    uint32_t change = (wish_in(wishes, class) ^ wish) << WISH_BITS * class;
    atomic_store_explicit(wishes, atomic_load_explicit(wishes, memory_order_relaxed) ^ change, memory_order_relaxed);
}

/* ---- The sender ---- */

static enum shm_transfer usual_transfer(const struct shm_link *link, const lmcoll_message *message)
{
    if (!is_tuned(link))
        return link->port->endpoint->copying == BCOL_COPY_SINGLE ? SHM_BY_PULL : SHM_BY_STAGING;
    size_t from = word_of(message) == GATHERS_WORD ? GATHER_SINGLE_COPY_FROM : USUAL_SINGLE_COPY_FROM;
    return message->len >= from ? SHM_BY_PULL : SHM_BY_STAGING;
}

enum shm_transfer bcol_shm_choose_transfer(const struct shm_link *link, lmcoll_message *message)
{
    unsigned wish = wish_in(wishes_for(link->reader.ack, message), class_of(message, message->len));
    bcol_hints(message)->is_timed = wish & IS_TRIAL;
    return wish == SHM_UNTUNED ? usual_transfer(link, message) : (enum shm_transfer)(wish % IS_TRIAL);
}

/* ---- The receiver ---- */

static bool suits(enum shm_transfer transfer, const struct trials *trials, size_t len)
{
    switch (transfer) {
    case SHM_BY_HALVES:
        return len <= SHM_SWAP_BYTES;
    case SHM_BY_MEMORY:
        return BCOL_HAS_STREAMING;
    case SHM_BY_PULL:
        return len > SHORTEST_SINGLE_COPY;
    default:
        /* The sender's help can at most halve the time. */
        return len > SHORTEST_SINGLE_COPY && trials->can_push &&
               trials->costs[SHM_BY_PULL] / 2 <= trials->costs[trials->best];
    }
}

/* The way to try after `transfer`, or SHM_TRANSFERS. A way that cost half as much again as the best is left out, and
 * its cost is forgotten by degrees. */
static enum shm_transfer next_transfer(struct trials *trials, enum shm_transfer transfer, size_t len)
{
    while (++transfer < SHM_TRANSFERS) {
        uint32_t *cost = &trials->costs[transfer];
        if (!suits(transfer, trials, len))
            continue;
        if (*cost - *cost / 3 <= trials->costs[trials->best])
            break;
        *cost -= *cost / 4;
    }
    return transfer;
}

/* A way's cost is its lower median, since noise only ever adds time. Plain staging is favoured by an eighth, so that
 * noise does not part the two directions of a link where the ways are close. */
static void rate_transfer(struct trials *trials, enum shm_transfer transfer)
{
    const uint32_t *samples = trials->samples;
    size_t cost = lmi_min(samples[0], samples[1]);
    if (trials->sampled == MOST_SAMPLES)
        cost = lmi_max(cost, lmi_min(lmi_max(samples[0], samples[1]), samples[2]));
    cost = transfer == SHM_BY_STAGING ? cost - cost / 8 : cost;
    trials->costs[transfer] = trials->sampled >= FEW_SAMPLES ? (uint32_t)cost : 0;
    if (trials->sampled >= FEW_SAMPLES && (trials->best == SHM_UNTUNED || cost < trials->costs[trials->best]))
        trials->best = (uint8_t)transfer;
    trials->sampled = trials->rounds_of_way = 0;
}

/* The sender's clock may be another time namespace's, and its stamp may be of another round. */
static void conclude_sample(struct sample *sample, uint64_t sender_ended_ns)
{
    struct trials *trials = sample->trials;
    sample->trials = NULL;
    if (!trials || sample->ended_ns <= sample->started_ns || sender_ended_ns < sample->sent_ns ||
        trials->sampled == MOST_SAMPLES)
        return;
    uint64_t spent_ns = sample->ended_ns - sample->started_ns + sample->staged_earlier_ns +
                        (lmi_max(sender_ended_ns, sample->started_ns) - sample->started_ns);
    trials->samples[trials->sampled++] =
        (uint32_t)lmi_min(lmi_min(spent_ns, UINT32_MAX) * 65536 / sample->len + 1, UINT32_MAX);
}

/* Counts a round, and gives the wish for the next. */
static unsigned next_wish(struct trials *trials, unsigned wish, size_t len)
{
    trials->rounds++;
    if (!(wish & IS_TRIAL)) {
        if (trials->rounds < lmi_max(trials->interval, FIRST_INTERVAL))
            return wish;
        trials->interval =
            (uint16_t)lmi_min(lmi_max(4 * (size_t)trials->interval, SHORTEST_INTERVAL), LONGEST_INTERVAL);
        trials->rounds = 0;
        trials->best = SHM_UNTUNED;
        return SHM_BY_STAGING | IS_TRIAL;
    }
    if (trials->sampled < (len < FEW_SAMPLES_FROM ? MOST_SAMPLES : FEW_SAMPLES) &&
        ++trials->rounds_of_way < MOST_ROUNDS_PER_WAY)
        return wish;
    rate_transfer(trials, wish % IS_TRIAL);
    enum shm_transfer next = next_transfer(trials, wish % IS_TRIAL, len);
    return next == SHM_TRANSFERS ? trials->best : next | IS_TRIAL;
}

/* Without memory for them, the link stays untuned. */
static struct trials *find_trials(struct shm_link *link, const lmcoll_message *message, unsigned class)
{
    if (!link->tuner && !(link->tuner = calloc(1, sizeof *link->tuner)))
        return NULL;
    struct trials **row = &link->tuner->trials[word_of(message)];
    return *row || (*row = calloc(CLASSES, sizeof **row)) ? *row + class : NULL;
}

static void note_first_line(struct shm_link *link, lmcoll_message *message, bool is_rendezvous)
{
    struct bcol_message *hints = bcol_hints(message);
    _Atomic uint32_t *wishes = wishes_for(link->in.ack, message);
    unsigned class = class_of(message, message->sent_len), wish = wish_in(wishes, class), wished = wish % IS_TRIAL;
    if (wished == SHM_BY_PULL)
        hints->sender_share = 0;
    else if (wished == SHM_BY_PUSH && hints->sender_share == 0 && !hints->is_operand)
        hints->sender_share = 1;
    struct trials *trials = find_trials(link, message, class);
    struct shm_tuner *tuner = link->tuner;
    if (!trials || tuner->round_is_counted)
        return;
    tuner->round_is_counted = true;
    trials->can_push |= !hints->is_operand;

    const struct shm_line *line = link->in.next;
    const struct shm_stamp stamp = is_rendezvous ? line->rendezvous.stamp : line->staged.stamp;
    conclude_sample(&tuner->sample, stamp.last_ended_ns);
    /* The first message of a way finds the caches as another way left them. That matters little if it is very
     * long, but staging's pages also fault at their first use. */
    bool is_as_wished =
        is_rendezvous ? wished != SHM_BY_MEMORY : line->staged.transfer == wished && wished < SHM_BY_PULL;
    bool is_typical = is_as_wished &&
                      (trials->last == wished || (wished != SHM_BY_STAGING && message->sent_len >= LONGER_THAN_CACHES));
    trials->last = (uint8_t)(is_as_wished ? wished : SHM_UNTUNED);
    unsigned next = next_wish(trials, wish, message->sent_len);
    if (next != wish) {
        set_wish(wishes, class, next);
    } else if (wish & IS_TRIAL && is_typical && stamp.began_ns != 0 && tuner->round_began_ns != 0) {
        tuner->sample = (struct sample){.trials = trials,
                                        .len = message->sent_len,
                                        .sent_ns = stamp.began_ns,
                                        .started_ns = lmi_max(tuner->round_began_ns, stamp.began_ns)};
        hints->is_timed = true;
    }
}

void bcol_shm_note_line(struct shm_link *link, lmcoll_message *message, bool is_rendezvous)
{
    if (!is_tuned(link))
        return;
    if (message->done == 0)
        note_first_line(link, message, is_rendezvous);
    const struct shm_line *line = link->in.next;
    if (is_rendezvous || !bcol_hints(message)->is_timed)
        return;
    struct sample *sample = &link->tuner->sample;
    uint64_t began_ns = line->staged.stamp.began_ns;
    if (began_ns < sample->started_ns)
        sample->staged_earlier_ns += lmi_min(sample->started_ns - began_ns, line->staged.spent_ns);
}

/* ---- Rounds ---- */

void bcol_shm_begin_round(lmcoll_message *receive)
{
    struct shm_link *link = (struct shm_link *)receive->link;
    if (!link->tuner)
        return;
    bool has_trials = atomic_load_explicit(wishes_for(link->in.ack, receive), memory_order_relaxed) & ANY_TRIAL;
    link->tuner->round_began_ns = has_trials ? lmi_now_ns() : 0;
    link->tuner->round_is_counted = false;
}

void bcol_shm_end_round(lmcoll_message *message)
{
    struct shm_link *link = (struct shm_link *)message->link;
    /* Only a receive has a sent_len. */
    *(message->sent_len > 0 ? &link->tuner->sample.ended_ns : &link->trial_ended_ns) = lmi_now_ns();
}

void bcol_shm_free_tuner(struct shm_tuner *tuner)
{
    for (size_t word = 0; tuner && word < SHM_WISH_WORDS; word++)
        free(tuner->trials[word]);
    free(tuner);
}
