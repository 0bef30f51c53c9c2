/* Messages between healthy ranks. */
#include "tests/verbs/job.h"
#include <sys/mman.h>
#include <unistd.h>

enum { KIB = 1024, MIB = 1024 * 1024 };

static void exchange_every_size(struct team *team)
{
    static const size_t edges[] = {2, 224, 1024, 8160, 32 * KIB, 16 * 8160, 256 * KIB};
    unsigned seed = 5;
    for (size_t i = 0; i < 3 * LMI_COUNT(edges); i++)
        exchange(team, !rank, !rank, edges[i / 3] + i % 3 - 1);
    for (unsigned i = 0; i < 19; i++)
        exchange(team, !rank, !rank, 1 + (size_t)rand_r(&seed) % (2U << i));
}

static void every_size(void)
{
    struct team team;
    start_team(&team);
    exchange_every_size(&team);
    exchange(&team, !rank, !rank, 8 * MIB + 5); /* more than one stripe for each rail */
    CHECK(!strstr(description(), "staged"));
    finish_team(&team);
}

static void one_end_cannot_register(void)
{
    struct team team;
    if (rank == 0)
        setenv("LMNGR_RCACHE_MAX_BYTES", "4k", 1);
    start_team(&team);
    exchange_every_size(&team);
    CHECK((strstr(description(), "buffers were staged") != NULL) == (rank == 0));
    finish_team(&team);
}

static void unlike_ranks_and_a_tiny_pool(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", rank ? "rxe1" : "rxe0,rxe1", 1);
    setenv("LMNGR_BLOCK_SIZE", rank ? "4k" : "1m", 1);
    setenv("LMNGR_LIST_SIZE", "3", 1);
    start_team(&team);
    for (size_t len = 1; len < 200 * KIB; len = 3 * len + 1)
        exchange(&team, !rank, !rank, len);
    finish_team(&team);
}

static size_t packets_sent(int device)
{
    char path[128], text[32];
    snprintf(path, sizeof path, "/sys/class/infiniband/rxe%d/ports/1/hw_counters/sent_pkts", device);
    nap(20); /* the kernel keeps a reading for 10 ms */
    FILE *file = fopen(path, "r");
    CHECK(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtoul(text, NULL, 10);
}

/* One way only, and with packets of 1 KiB, so each of the sender's devices sends about 512. */
static void carry_a_mebibyte(void)
{
    static char data[MIB];
    struct team team;
    start_team(&team);
    size_t before[] = {packets_sent(0), packets_sent(1)};
    barrier();
    CHECK((rank ? receive_from : send_to)(&team, !rank, data, sizeof data) == LMNGR_OK);
    barrier();
    CHECK(packets_sent(0) - before[0] >= 500 && packets_sent(1) - before[1] >= 500);
    finish_team(&team);
}

static void carry_a_staged_mebibyte(void)
{
    limit_locked_memory(8 * MIB);
    carry_a_mebibyte();
}

static void new_pages_and_odd_memory(void)
{
    static const int kinds[] = {MAP_PRIVATE, MAP_PRIVATE, MAP_SHARED, MAP_SHARED, MAP_PRIVATE};
    size_t len = 100 * KIB;
    struct team team;
    start_team(&team);
    char *data = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < LMI_COUNT(kinds); i++) {
        CHECK(mmap(data, len, PROT_READ | PROT_WRITE, kinds[i] | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data);
        if (rank == 0) {
            fill(data, len, i);
            CHECK(i % 2 || mprotect(data, len, PROT_READ) == 0);
        }
        CHECK((rank ? receive_from : send_to)(&team, !rank, data, len) == LMNGR_OK && holds(data, len, i));
    }
    finish_team(&team);
}

static const char *block_data;
static size_t bytes_from_block, notes_posted;

static bool count_bytes_from_block(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    for (int i = 0; i < request->num_sge && qp->qp_type == IBV_QPT_RC; i++) {
        const struct ibv_sge *piece = &request->sg_list[i];
        bytes_from_block += piece->addr - (uintptr_t)block_data < 64 * KIB ? piece->length : 0;
        notes_posted += piece->length == sizeof(struct verbs_note);
    }
    return true;
}

static void blocks_are_sent_in_place(void)
{
    struct team team;
    lmngr_block *block;
    start_team(&team);
    CHECK(lmngr_alloc(pool, &block) == LMNGR_OK);
    char *data = lmngr_block_addr(block);
    block_data = data;
    spy_on_posts(count_bytes_from_block);
    for (size_t i = 0; i < 4; i++) {
        if (rank == 0)
            fill(data, 64 * KIB, i);
        CHECK((rank ? receive_from : send_to)(&team, !rank, data, 64 * KIB) == LMNGR_OK && holds(data, 64 * KIB, i));
    }
    CHECK(rank == 1 || (bytes_from_block == 4 * 64 * KIB && notes_posted == 0)); /* so no key was given away */
    CHECK(lmngr_free(block) == LMNGR_OK);
    finish_team(&team);
}

static const struct ibv_qp *last_reader;
static struct verbs_note held_back;

/* Keeps back the note that follows the last stripe's reads, and lets its credit through. */
static bool hold_back_last_note(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    static unsigned notes;
    if (request->opcode == IBV_WR_RDMA_READ)
        last_reader = qp;
    if (qp->qp_type != IBV_QPT_RC || request->opcode != IBV_WR_SEND)
        return true;
    struct verbs_note *note = (struct verbs_note *)(uintptr_t)request->sg_list[0].addr;
    if (note->header.kind == VERBS_TAKEN && ++notes == 2) {
        CHECK(qp == last_reader);
        held_back = *note;
        note->header.kind = VERBS_CREDIT;
    }
    return true;
}

static void keys_outlive_repeated_reads(void)
{
    static char data[40 * KIB];
    struct team team;
    start_team(&team);
    exchange(&team, !rank, !rank, 8);
    lmcoll_message message = message_for(&team, !rank, data, sizeof data);
    const struct verbs_link *link = (const struct verbs_link *)message.link;
    if (rank == 0) {
        do
            CHECK(bcol_verbs.send(&message) == LMNGR_PENDING);
        while (link->credited != link->sent);
        CHECK(bcol_verbs.send(&message) == LMNGR_PENDING && link->offers == 1);
    } else {
        spy_on_posts(hold_back_last_note);
        CHECK(run(&team, &message, 0, 1) == LMNGR_OK && held_back.header.kind == VERBS_TAKEN);
    }
    barrier();
    if (rank == 0) {
        CHECK(run(&team, &message, 1, 1) == LMNGR_OK);
    } else {
        verbs_lock(&inside()->lock);
        bcol_verbs_post_note(link->peer, link->peer->paths[1].qp == last_reader, &held_back, NULL);
        verbs_unlock(&inside()->lock);
    }
    finish_team(&team);
}

static void application_holds_every_block(void)
{
    struct team team;
    lmngr_block *blocks[24];
    size_t count = 0;
    limit_locked_memory(8 * MIB);
    start_team(&team);
    while (lmngr_alloc(pool, &blocks[count]) == LMNGR_OK)
        count++;
    CHECK(count >= 16);
    for (size_t len = 5; len < MIB; len *= 10)
        exchange(&team, !rank, !rank, len);
    team_close(&team);
    close_endpoint();
    CHECK(lmngr_free_bulk(blocks, count) == LMNGR_OK && status_number("VmPin") == 0);
}

static size_t most_pinned;

/* Whatever is registered for a message is pinned when its request is posted. */
static bool sample_pinned(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    (void)qp;
    if (request->opcode == IBV_WR_RDMA_READ || (request->send_flags & IBV_SEND_INLINE))
        most_pinned = lmi_max(most_pinned, status_number("VmPin"));
    return true;
}

static void pins_half_of_the_lock_limit(void)
{
    static char buffers[12][250 * KIB];
    struct team team;
    limit_locked_memory(8 * MIB);
    start_team(&team);
    CHECK(inside()->rail_count == 2 && strstr(description(), "are staged; raise ulimit -l"));
    spy_on_posts(sample_pinned);
    size_t at_rest = status_number("VmPin");
    for (size_t i = 0; i < LMI_COUNT(buffers); i += 2) {
        lmcoll_message messages[] = {message_for(&team, !rank, buffers[i], sizeof buffers[i]),
                                     message_for(&team, !rank, buffers[i + 1], sizeof buffers[i])};
        CHECK(run(&team, messages, 1, 2) == LMNGR_OK);
    }
    exchange(&team, !rank, !rank, 5 * MIB);
    printf("  rank %d pinned %zu KiB at rest and at most %zu KiB\n", rank, at_rest, most_pinned);
    CHECK(most_pinned > at_rest && most_pinned <= 4 * KIB);
    finish_team(&team);
}

static void absent_teams_block_nobody(void)
{
    enum { TEAMS = 8, LEN = 8000 };
    static char data[LEN];
    struct team team, absent[TEAMS];
    size_t sent = 0;
    start();
    team_open(&team, 1);
    for (uint32_t i = 0; i < TEAMS; i++)
        team_open(&absent[i], 2 + i);
    barrier();
    /* Rank 1 is not even in the library while far more arrives than it has buffers for. */
    for (; rank == 0 && sent < TEAMS * VERBS_WINDOW; sent++) {
        fill(data, LEN, sent);
        CHECK(send_to(&absent[sent % TEAMS], 1, data, LEN) == LMNGR_OK);
    }
    barrier();
    for (size_t len = 1; len < MIB; len *= 20)
        exchange(&team, !rank, !rank, len);
    if (rank == 0) {
        lmcoll_message one_more = message_for(&absent[0], 1, data, 1);
        CHECK(bcol_verbs.send(&one_more) == LMNGR_PENDING);
    }
    barrier();
    for (size_t i = 0; rank == 1 && i < TEAMS * VERBS_WINDOW; i++)
        CHECK(receive_from(&absent[i % TEAMS], 0, data, LEN) == LMNGR_OK && holds(data, LEN, i));
    for (size_t i = 0; i < TEAMS; i++)
        team_close(&absent[i]);
    barrier();
    finish_team(&team);
}

static void slow_receiver_keeps_memory_flat(void)
{
    const char *asked = getenv("VERBS_TEST_MESSAGES");
    size_t count = asked ? strtoul(asked, NULL, 10) : 10000, heap = 0;
    struct team team;
    if (asked)
        alarm(0); /* a long run by hand has no time limit */
    start_team(&team);
    for (size_t i = 0; i < count; i++) {
        size_t value = rank ? 0 : i;
        CHECK((rank ? receive_from : send_to)(&team, !rank, &value, sizeof value) == LMNGR_OK && value == i);
        if (rank == 1 && i % (count / 10) == 0) {
            nap(150);
            heap = heap ? heap : heap_bytes();
        }
        heap = rank == 0 && i == 100 ? heap_bytes() : heap;
    }
    CHECK(heap_bytes() <= heap + 16 * KIB);
    finish_team(&team);
}

static bool lose_some_datagrams(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    static unsigned seed;
    (void)request;
    seed += (unsigned)rank;
    return qp->qp_type != IBV_QPT_UD || rand_r(&seed) % 3 != 0;
}

static void all_connect_at_once_despite_loss(void)
{
    struct team team;
    CHECK(try_open() == LMNGR_OK);
    spy_on_posts(lose_some_datagrams);
    team_open(&team, 1);
    CHECK(try_join() == LMNGR_OK);
    unsigned connected = 0;
    for (int i = 0; i < size; i++)
        connected += inside()->peers[i] && inside()->peers[i]->rail_count > 0;
    CHECK(connected == 2);
    barrier();
    for (size_t len = 10; len <= 100000; len *= 100)
        exchange_with_all(&team, len);
    finish_team(&team);
}

static void *exchange_at_random(void *arg)
{
    struct team *team = arg;
    unsigned seed = team->ids[0];
    for (unsigned i = 0; i < 36; i++)
        exchange(team, !rank, !rank, 1 + (size_t)rand_r(&seed) % (2U << i % 18));
    team_close(team);
    return NULL;
}

static void threads_share_an_endpoint(void)
{
    struct team teams[3];
    pthread_t threads[LMI_COUNT(teams)];
    start();
    for (uint32_t i = 0; i < LMI_COUNT(teams); i++)
        team_open(&teams[i], i);
    barrier();
    for (size_t i = 0; i < LMI_COUNT(teams); i++)
        CHECK(pthread_create(&threads[i], NULL, exchange_at_random, &teams[i]) == 0);
    for (size_t i = 0; i < LMI_COUNT(teams); i++)
        pthread_join(threads[i], NULL);
    finish();
}

static void many_teams_share_connections(void)
{
    struct team team;
    char stale = 1;
    start();
    const struct ibv_qp *qp = inside()->peers[!rank]->paths[0].qp;
    size_t heap = heap_bytes();
    for (uint32_t i = 0; i < 100000; i++) {
        team_open(&team, i << LMCOLL_PORT_INDEX_BITS);
        message_for(&team, !rank, NULL, 0);
        if (i % 1000 == 0) {
            barrier();
            exchange(&team, !rank, !rank, 8);
            CHECK(send_to(&team, !rank, &stale, 1) == LMNGR_OK); /* which the next team must not get */
        }
        team_close(&team);
    }
    CHECK(heap_bytes() <= heap + 64 * KIB && inside()->peers[!rank]->paths[0].qp == qp);
    barrier();
    finish();
}

/* The library judges lengths and signatures, so the module must bring it whatever was sent, and spoil nothing. */
static void send_other_lengths(struct team *team, size_t longest_excess)
{
    static const size_t lens[] = {1, 5, 240, 4000, 9000, 70000};
    static char data[70001];
    for (size_t i = 0; i < LMI_COUNT(lens) * LMI_COUNT(lens); i++) {
        size_t sent = lens[i / LMI_COUNT(lens)], room = lens[i % LMI_COUNT(lens)], kept = lmi_min(sent, room);
        if (sent > room && sent > longest_excess)
            continue;
        lmcoll_message message = message_for(team, !rank, data, rank ? room : sent);
        message.signature = rank ? 0 : (uint32_t)i;
        fill(data, kept + 1, i + (size_t)rank);
        char guard = data[kept];
        CHECK(run(team, &message, rank == 0, 1) == LMNGR_OK && holds(data, kept, i) && data[kept] == guard);
        CHECK(rank == 0 || (message.sent_len == sent && message.signature == i));
    }
}

static void envelopes_by_verbs(void)
{
    struct team team;
    start_team(&team);
    send_other_lengths(&team, SIZE_MAX);
    finish_team(&team);
}

static void envelopes_by_the_host(void)
{
    struct team team;
    has_host = true;
    setenv("LMNGR_VERBS_TRIAL", "0", 1);
    start();
    bcol_verbs_leave_to_host(inside());
    team_open(&team, 1);
    send_other_lengths(&team, 4096);
    finish_team(&team);
}

const struct job_case transfer_cases[] = {{"envelopes come by verbs", 2, envelopes_by_verbs},
                                          {"envelopes come by the host", 2, envelopes_by_the_host},
                                          {"every size arrives", 2, every_size},
                                          {"one end cannot register", 2, one_end_cannot_register},
                                          {"unlike ranks and a tiny pool", 2, unlike_ranks_and_a_tiny_pool},
                                          {"both rails carry a registered message", 2, carry_a_mebibyte},
                                          {"both rails carry a staged message", 2, carry_a_staged_mebibyte},
                                          {"new pages and odd memory", 2, new_pages_and_odd_memory},
                                          {"blocks are sent in place", 2, blocks_are_sent_in_place},
                                          {"keys outlive repeated reads", 2, keys_outlive_repeated_reads},
                                          {"the application holds every block", 2, application_holds_every_block},
                                          {"a rank pins half of the lock limit", 2, pins_half_of_the_lock_limit},
                                          {"absent teams block nobody", 2, absent_teams_block_nobody},
                                          {"a slow receiver keeps memory flat", 2, slow_receiver_keeps_memory_flat},
                                          {"all connect at once despite loss", 6, all_connect_at_once_despite_loss},
                                          {"threads share an endpoint", 2, threads_share_an_endpoint},
                                          {"many teams share connections", 2, many_teams_share_connections},
                                          {0}};
