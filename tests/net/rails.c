/* One of two rails is cut again and again, under collectives and transfers. The rails are TCP between two network
 * namespaces, or in the guest two of verbs. CUTS asks for a longer run. */
#include "bench/net/hosts.h"
#include "tests/coll/harness/cases.h"

#include <lmngr/transfer.h>

enum { BLOCKS = 8, ROUNDS_PER_CUT = 4 };

static struct shared {
    atomic_int rounds;
    atomic_bool ends;
    struct card {
        char address[1024], descriptor[1024];
        size_t address_len, descriptor_len;
    } cards[2];
} * shared;

static bool in_guest;
static size_t block_len;

struct mover {
    lmngr_agent *agent;
    lmngr_local *local; /* what the other puts, what this one puts, and what this one gets back */
    lmngr_peer *peer;
    lmngr_remote *remote;
};

static struct mover open_mover(struct rank *self)
{
    struct mover mover;
    struct card *own = &shared->cards[self->rank], *other = &shared->cards[!self->rank];
    MUST(lmngr_agent_create(NULL, &mover.agent));
    MUST(lmngr_agent_alloc(mover.agent, 3 * block_len * BLOCKS, LMNGR_WRITABLE, &mover.local));
    const void *address = lmngr_agent_address(mover.agent, &own->address_len);
    const void *descriptor = lmngr_local_descriptor(mover.local, &own->descriptor_len);
    memcpy(own->address, address, own->address_len);
    memcpy(own->descriptor, descriptor, own->descriptor_len);
    rank_meet(self);
    MUST(lmngr_agent_connect(mover.agent, other->address, other->address_len, 60000, &mover.peer));
    MUST(lmngr_peer_open(mover.peer, other->descriptor, other->descriptor_len, LMNGR_WAY_AUTO, 60000, &mover.remote));
    return mover;
}

static void require_round(const uint64_t *words, uint64_t round, int rank)
{
    for (size_t i = 0; i < block_len * BLOCKS / 8; i++)
        REQUIRE(words[i] == (round << 32 | i << 1 | (uint64_t)rank), "word %zu of round %zu is %#zx", i, (size_t)round,
                (size_t)words[i]);
}

static void move(const struct mover *mover, size_t part, bool puts)
{
    uint64_t here[BLOCKS], there[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        there[i] = i * block_len;
        here[i] = there[i] + part * block_len * BLOCKS;
    }
    const lmngr_batch batch = {.struct_size = sizeof batch,
                               .local = mover->local,
                               .local_offsets = here,
                               .remote = mover->remote,
                               .remote_offsets = there,
                               .count = BLOCKS,
                               .length = block_len};
    lmngr_transfer *transfer;
    MUST((puts ? lmngr_put : lmngr_get)(&batch, &transfer));
    MUST(lmngr_transfer_wait(transfer, LMNGR_WAIT_FOREVER));
    lmngr_transfer_free(transfer);
}

/* Every round writes the same places anew, so anything that lands late shows. */
static void work(struct rank *self)
{
    if (in_guest)
        set_option("LMNGR_VERBS_DEVICES", self->rank ? "rxe1,rxe2" : "rxe0,rxe2");
    else
        hosts_enter(self->rank);
    lmcoll_team *team = rank_join(self);
    struct mover mover = open_mover(self);
    uint64_t seed = 1, *words = lmngr_local_addr(mover.local);
    size_t count = block_len * BLOCKS / 8;
    for (uint64_t round = 1, ends = false; !ends; round++) {
        struct shape shape = shape_draw((lmcoll_collective)draw(&seed, COLLECTIVES), 2, 2 * count * 8, &seed);
        trial_run(team, &shape, self->rank, 1);
        for (size_t i = 0; i < count; i++)
            words[count + i] = round << 32 | i << 1 | (uint64_t)self->rank;
        move(&mover, 1, true);
        move(&mover, 2, false);
        require_round(words + 2 * count, round, self->rank);
        MUST(lmcoll_barrier(team));
        usleep(3000);
        require_round(words, round, !self->rank);
        ends = shared->ends;
        MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &ends, 1, LMCOLL_UINT64, LMCOLL_MAX));
        shared->rounds += self->rank == 0;
    }
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    printf("rank %d: %s", self->rank, info.notes);
    int noted = strstr(info.notes, ": rail 0 lost ") != NULL;
    MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &noted, 1, LMCOLL_INT32, LMCOLL_MAX));
    REQUIRE(noted, "the notes tell of no failed rail");
    lmngr_remote_close(mover.remote);
    lmngr_peer_release(mover.peer);
    MUST(lmngr_local_close(mover.local));
    MUST(lmngr_agent_close(mover.agent));
    MUST(lmcoll_team_destroy(team));
}

static size_t bytes_received(pid_t rank, int wire)
{
    char path[64], line[256], name[16];
    size_t bytes = 0;
    snprintf(path, sizeof path, "/proc/%d/net/dev", rank);
    snprintf(name, sizeof name, in_guest ? "net%d:" : "wire%d:", wire);
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file))
        if (strstr(line, name))
            bytes = strtoull(strstr(line, name) + strlen(name), NULL, 10);
    REQUIRE(file && fclose(file) == 0, "cannot read %s", path);
    return bytes;
}

static void set_wire(int wire, enum cut cut, bool is_cut)
{
    if (!in_guest)
        (is_cut ? hosts_cut : hosts_mend)(wire, cut);
    else
        REQUIRE(system(is_cut ? "cut-wire" : "cut-wire mend") == 0, "cannot change the wire");
}

/* A rail is cut once it carries data again, and mended once the ranks have gone on without it. */
static void cut_in_turn(const struct job *job, const pid_t *pids)
{
    static uint64_t cuts, seed = 5;
    static size_t bytes_when_mended;
    static int wire, mending_round;
    enum cut cut = cuts / 2 % 2 ? CUT_LINK : CUT_SILENTLY;
    if (shared->ends || shared->rounds == 0)
        return;
    if (mending_round && shared->rounds >= mending_round) {
        set_wire(wire, cut, false);
        mending_round = 0;
        bytes_when_mended = 0;
        cuts++;
    } else if (!mending_round && !bytes_when_mended) {
        bytes_when_mended = 1 + bytes_received(pids[0], wire);
    } else if (!mending_round && bytes_received(pids[0], wire) > bytes_when_mended + 4 * block_len * BLOCKS) {
        shared->ends = cuts == job->seed;
        if (shared->ends)
            return;
        wire = in_guest ? 0 : (int)(cuts % 2);
        usleep((useconds_t)draw(&seed, 5000));
        set_wire(wire, cut, true);
        mending_round = shared->rounds + ROUNDS_PER_CUT;
    }
}

static void no_byte_is_wrong_and_the_rail_is_taken_back(void)
{
    const char *asked = getenv("CUTS");
    in_guest = getenv("GUEST");
    block_len = in_guest ? 16 * KIB : 128 * KIB;
    uint64_t cuts = asked ? strtoull(asked, NULL, 10) : in_guest ? 2 : 12;
    shared = job_share(sizeof *shared);
    set_option("LMNGR_TRANSPORTS", in_guest ? "verbs" : "tcp");
    if (!in_guest && !hosts_create())
        skip_case("this user cannot make namespaces");
    for (int wire = 0; !in_guest && wire < 2; wire++)
        hosts_add_wire(wire, false);
    set_option("LMNGR_TCP_INTERFACES", in_guest ? "lo" : "wire0,wire1");
    job_run(&(struct job){.ranks = 2, .seed = cuts, .limit_s = 200 + 10 * (unsigned)cuts, .watch = cut_in_turn}, work);
    printf("%zu cuts in %d rounds\n", (size_t)cuts, shared->rounds);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(no_byte_is_wrong_and_the_rail_is_taken_back)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
