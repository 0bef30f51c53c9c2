/* Seeded rounds of random batches, disturbed by a cancel, a close or a kill, and checked byte by byte against a model.
 * $TRANSFER_SEED varies it. With $TRANSFER_SECONDS it is a soak, which lasts that long too. */
#include "tests/transfer/rig.h"
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* Transfer i of a round has cell i of our memory, and cell i of one region of one of the two live targets. */
enum { LIVE = 2, REGIONS = 2, TRANSFERS = 4, CELL = 384 * KIB, REGION = TRANSFERS * CELL, MOST_BLOCKS = 64 };
enum { POISON = 0xee };

struct side {
    struct target *target;
    lmngr_remote *remotes[REGIONS];
};

struct move {
    struct side *side;
    size_t region;
    bool writes, may_fail;
    lmngr_transfer *transfer;
    unsigned char *here, *there;
    unsigned char before[CELL], after[CELL]; /* the destination's cell */
};

static struct side sides[LIVE];
static struct move moves[TRANSFERS];
static uint64_t seed;
static size_t next_target, counts[3];

static void open_slot(struct side *side, size_t region)
{
    side->remotes[region] = target_open(side->target, region, region * REGION, REGION, LMNGR_WRITABLE);
}

static void take_next_target(struct side *side)
{
    side->target = &rig.targets[next_target++];
    if (!side->target->peer)
        target_connect(side->target);
    for (size_t region = 0; region < REGIONS; region++)
        open_slot(side, region);
}

static void start_move(struct move *move, size_t cell)
{
    uint64_t here[MOST_BLOCKS], there[MOST_BLOCKS], lengths[MOST_BLOCKS];
    size_t count = 1 + draw(&seed, draw(&seed, 2) ? MOST_BLOCKS : 2), slot = CELL / count, turn = draw(&seed, count);
    move->side = &sides[draw(&seed, LIVE)];
    move->region = draw(&seed, REGIONS);
    move->writes = draw(&seed, 2);
    move->may_fail = false;
    move->here = rig.memory + cell * CELL;
    move->there = move->side->target->memory + move->region * REGION + cell * CELL;
    unsigned char *source = move->writes ? move->here : move->there,
                  *destination = move->writes ? move->there : move->here;
    fill(source, CELL, seed);
    fill(destination, CELL, ~seed);
    memcpy(move->before, destination, CELL);
    memcpy(move->after, destination, CELL);
    for (size_t i = 0; i < count; i++) {
        lengths[i] = slot - draw(&seed, slot / 4 + 1);
        size_t from = i * slot + draw(&seed, slot - lengths[i] + 1),
               to = (i + turn) % count * slot + draw(&seed, slot - lengths[i] + 1);
        memcpy(move->after + to, source + from, lengths[i]);
        here[i] = cell * CELL + (move->writes ? from : to);
        there[i] = cell * CELL + (move->writes ? to : from);
    }
    move->transfer = begin(move->writes ? lmngr_put : lmngr_get,
                           BATCH(.local_offsets = here, .remote = move->side->remotes[move->region],
                                 .remote_offsets = there, .count = count, .lengths = lengths));
}

static void check_partial(const struct move *move, const unsigned char *destination)
{
    for (size_t at = 0; at < CELL; at += 64)
        if (memcmp(destination + at, move->before + at, 64) != 0 && memcmp(destination + at, move->after + at, 64) != 0)
            for (size_t byte = at; byte < at + 64; byte++)
                CHECK(destination[byte] == move->before[byte] || destination[byte] == move->after[byte]);
}

/* Our cell is poisoned as soon as it is ours again, so that a late read or write of it shows. */
static lmngr_status end_move(struct move *move)
{
    lmngr_status status = end(move->transfer);
    CHECK(status == LMNGR_OK || move->may_fail);
    counts[status == LMNGR_OK ? 0 : status == LMNGR_ERR_ABORTED ? 1 : 2]++;
    if (!move->writes && status == LMNGR_OK)
        CHECK(memcmp(move->here, move->after, CELL) == 0);
    else if (!move->writes)
        check_partial(move, move->here);
    memset(move->here, POISON, CELL);
    return status;
}

static void allow_failures(const struct side *side, size_t first_region, size_t end_region)
{
    for (struct move *move = moves; move < moves + TRANSFERS; move++)
        move->may_fail |= move->side == side && first_region <= move->region && move->region < end_region;
}

/* Whatever a cancelled put left on the network has arrived once a later round trip has ended. */
static void flush(const struct side *side)
{
    lmngr_peer *peer;
    OK(lmngr_agent_connect(rig.agent, side->target->address.data, side->target->address.len, PATIENCE_MS, &peer));
    lmngr_peer_release(peer);
}

static void play_round(void)
{
    static unsigned char at_close[REGION];
    enum { CANCEL, CLOSE, KILL, CALM } event = (unsigned)draw(&seed, 4);
    struct side *side = &sides[draw(&seed, LIVE)];
    size_t region = draw(&seed, REGIONS);
    unsigned char *closed = side->target->memory + region * REGION;
    if (event == KILL && next_target == MOST_TARGETS)
        event = CLOSE;
    bool is_stopped = event != CLOSE && event != CALM && draw(&seed, 2);
    if (is_stopped)
        target_signal(side->target, SIGSTOP);
    for (size_t i = 0; i < TRANSFERS; i++)
        start_move(&moves[i], i);
    if (event == CANCEL) {
        for (struct move *move = moves; move < moves + TRANSFERS; move++)
            if ((move->may_fail = draw(&seed, 2)))
                lmngr_transfer_cancel(move->transfer);
        target_signal(side->target, SIGCONT);
    } else if (event == CLOSE) {
        target_close_region(side->target, region);
        memcpy(at_close, closed, REGION);
        allow_failures(side, region, region + 1);
    } else if (event == KILL) {
        target_signal(side->target, SIGKILL);
        allow_failures(side, 0, REGIONS);
    }
    lmngr_status statuses[TRANSFERS];
    for (size_t i = 0; i < TRANSFERS; i++)
        statuses[i] = end_move(&moves[i]);
    for (size_t i = 0; i < LIVE; i++)
        if (sides[i].target->pid)
            flush(&sides[i]);
    for (size_t i = 0; i < TRANSFERS; i++) {
        CHECK(is_all(moves[i].here, CELL, POISON));
        if (moves[i].writes && statuses[i] == LMNGR_OK)
            CHECK(memcmp(moves[i].there, moves[i].after, CELL) == 0);
        else if (moves[i].writes)
            check_partial(&moves[i], moves[i].there);
    }
    if (event == CLOSE) {
        CHECK(memcmp(at_close, closed, REGION) == 0);
        lmngr_remote_close(side->remotes[region]);
        open_slot(side, region);
    } else if (event == KILL) {
        for (size_t i = 0; i < REGIONS; i++)
            lmngr_remote_close(side->remotes[i]);
        take_next_target(side);
    }
}

static size_t setting(const char *name, size_t fallback)
{
    const char *text = getenv(name);
    return text ? strtoul(text, NULL, 10) : fallback;
}

static size_t heap_bytes(void)
{
#if __GLIBC_PREREQ(2, 33)
    return mallinfo2().uordblks;
#else
    return (unsigned)mallinfo().uordblks;
#endif
}

/* The heap's slack is for what cancelled transfers have left on the network. */
static void soak(size_t seconds)
{
    enum { LAP = 100, WARM_UP_LAPS = 3, DESCRIPTOR_SLACK = 8 };
    size_t heap = 0, descriptors = 0;
    uint64_t end_ns = lmi_now_ns() + seconds * 1000000000;
    for (size_t lap = 0; lmi_now_ns() < end_ns; lap++) {
        alarm(PATIENCE_MS / 1000 * 2);
        for (size_t round = 0; round < LAP; round++)
            play_round();
        if (lap < WARM_UP_LAPS) {
            heap = heap_bytes();
            descriptors = count_entries("/proc/self/fd");
        }
        CHECK(heap_bytes() <= heap + 16 * MIB && count_entries("/proc/self/fd") <= descriptors + DESCRIPTOR_SLACK);
    }
    if (seconds > 0)
        fprintf(stderr, "the heap had %zu KiB after the warm-up, and has %zu\n", heap / KIB, heap_bytes() / KIB);
}

Test(model, random_batches_closes_cancels_and_kills_leave_no_wrong_or_late_byte)
{
    rig_start(MOST_TARGETS, 0);
    seed = setting("TRANSFER_SEED", 1);
    size_t rounds = rig.is_slow ? 10 : 100;
    for (size_t i = 0; i < LIVE; i++)
        take_next_target(&sides[i]);
    for (size_t round = 0; round < rounds; round++)
        play_round();
    soak(setting("TRANSFER_SECONDS", 0));
    fprintf(stderr, "%zu transfers succeeded, %zu were cancelled and %zu failed\n", counts[0], counts[1], counts[2]);
    CHECK(counts[0] > 0 && next_target > LIVE);
    for (size_t i = 0; i < LIVE * REGIONS; i++)
        lmngr_remote_close(sides[i / REGIONS].remotes[i % REGIONS]);
    rig_end();
}
