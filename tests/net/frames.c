/* Two agents in one process, over the transport that LMNGR_TRANSPORTS names. The test reaches inside them only to break
 * their connections. */
#include "tests/coll/harness/cases.h"
#include "tests/coll/harness/usage.h"

#include "lmngr/core/options.h"
#include "net/protocol/state.h"

enum { MOST_IN_FLIGHT = 24, LONGEST = 700000 };

struct header {
    uint64_t number, len;
};

/* An agent's user. Each frame's length and bytes follow from its number. */
struct side {
    struct net_agent *agent;
    struct net_peer *peer;
    uint64_t sent, received, borrowed, failures;
};

static struct side sides[2];

static uint8_t byte_of(uint64_t number, size_t place)
{
    return (uint8_t)(number * 31 + place + place / 251);
}

/* The payload is scattered in two halves, the second first. */
static void begin(struct net_peer *peer, struct net_arrival *arrival)
{
    const struct header *header = arrival->header;
    size_t half = arrival->len / 2;
    REQUIRE(arrival->header_len == sizeof *header && header->len == arrival->len, "a header is wrong");
    struct iovec *pieces = arrival->arg = allocate(1, 3 * sizeof *pieces + arrival->len);
    pieces[0] = (struct iovec){(char *)(pieces + 3) + arrival->len - half, half};
    pieces[2] = (struct iovec){pieces + 3, arrival->len - half};
    arrival->pieces = pieces;
    arrival->count = 3;
    (void)peer;
}

static void end(struct net_peer *peer, struct net_arrival *arrival, lmngr_status status)
{
    struct side *side = net_agent_arg(peer);
    uint64_t number = ((const struct header *)arrival->header)->number;
    for (size_t piece = 0, place = 0; status == LMNGR_OK && piece < 3; piece++)
        for (size_t i = 0; i < arrival->pieces[piece].iov_len; i++, place++)
            REQUIRE(((uint8_t *)arrival->pieces[piece].iov_base)[i] == byte_of(number, place),
                    "byte %zu of frame %zu is wrong", place, (size_t)number);
    REQUIRE(status != LMNGR_OK || number == side->received++, "frame %zu is out of order", (size_t)number);
    free(arrival->arg);
}

static void failed(struct net_peer *peer)
{
    ((struct side *)net_agent_arg(peer))->failures++;
}

static void open_side(struct side *side)
{
    static const struct net_handlers handlers = {begin, end, failed};
    size_t transports;
    MUST(lmi_option(LMI_OPT_TRANSPORTS, &transports));
    *side = (struct side){0};
    MUST(net_open(&(struct net_params){.handlers = &handlers,
                                       .arg = side,
                                       .transports = (unsigned)transports,
                                       .required = (unsigned)transports & ~(unsigned)NET_SHM},
                  &side->agent));
}

static lmngr_status call(struct side *from, const struct net_address *to)
{
    net_lock(from->agent);
    lmngr_status status = net_find_peer(from->agent, to, sizeof *to, &from->peer);
    for (bool is_found = status == LMNGR_OK; is_found;) {
        is_found = (status = net_reach(from->peer, from->agent->params.required)) == LMNGR_PENDING;
        net_unlock(from->agent);
        usleep(is_found ? 200 : 0);
        net_lock(from->agent);
    }
    net_unlock(from->agent);
    return status;
}

static void open_both(void)
{
    for (int i = 0; i < 2; i++)
        open_side(&sides[i]);
    for (int i = 0; i < 2; i++)
        MUST(call(&sides[i], net_address(sides[!i].agent)));
}

static void close_both(void)
{
    for (int i = 0; i < 2; i++)
        net_close(sides[i].agent);
}

static uint64_t read_count(const struct side *side, const uint64_t *count)
{
    net_lock(side->agent);
    uint64_t value = *count;
    net_unlock(side->agent);
    return value;
}

static void await(const struct side *side, const uint64_t *count, uint64_t value)
{
    for (double deadline = seconds_now() + 120; read_count(side, count) != value; usleep(200))
        REQUIRE(seconds_now() < deadline, "a count stays at %zu, and not %zu", (size_t)*count, (size_t)value);
}

struct loan {
    struct side *side;
    uint8_t bytes[];
};

static void returned(void *arg, lmngr_status status)
{
    MUST(status);
    ((struct loan *)arg)->side->borrowed--;
    free(arg);
}

/* The payload is copied, lent, or lent and then recalled. Whatever is the caller's again is spoilt at once. */
static void send_next(struct side *side, size_t len, uint64_t *seed)
{
    const struct header header = {side->sent++, len};
    struct loan *loan = allocate(1, sizeof *loan + len);
    loan->side = side;
    for (size_t i = 0; i < len; i++)
        loan->bytes[i] = byte_of(header.number, i);
    size_t cut = draw(seed, len + 1), way = draw(seed, 3);
    const struct iovec pieces[] = {{loan->bytes, cut}, {loan->bytes + cut, len - cut}};
    const struct net_frame_params frame = {
        &header, sizeof header, pieces, 2, (unsigned)draw(seed, 4), way ? returned : NULL, loan};
    net_lock(side->agent);
    MUST(net_send(side->peer, &frame, NULL));
    side->borrowed += way == 1;
    if (way == 2)
        net_recall(side->peer, loan);
    if (way != 1) {
        explicit_bzero(loan->bytes, len);
        free(loan);
    }
    net_unlock(side->agent);
}

static bool break_a_connection(const struct side *side, uint64_t *seed)
{
    net_lock(side->agent);
    struct net_connection *conn = side->peer->conns;
    for (size_t skipped = draw(seed, 3); conn && conn->next && skipped > 0; skipped--)
        conn = conn->next;
    bool breaks = conn && net_is_up(conn);
    if (breaks)
        net_lose(conn, LMI_FAIL(LMNGR_ERR_PEER, "the test broke it"));
    net_unlock(side->agent);
    return breaks;
}

static void finish_frames(void)
{
    for (int i = 0; i < 2; i++) {
        await(&sides[!i], &sides[!i].received, sides[i].sent);
        await(&sides[i], &sides[i].borrowed, 0);
    }
}

static void frames_arrive_once_and_in_order_while_connections_break(void)
{
    size_t steps = getenv("GUEST") ? 150 : 2500, longest = getenv("GUEST") ? LONGEST / 8 : LONGEST, breaks = 0;
    uint64_t seed = 1;
    open_both();
    for (size_t step = 0; step < steps; step++) {
        struct side *side = &sides[draw(&seed, 2)], *other = &sides[side == sides];
        send_next(side, draw(&seed, one_in(&seed, 6) ? longest : 3000), &seed);
        if (one_in(&seed, 25))
            breaks += break_a_connection(side, &seed);
        if (side->sent % MOST_IN_FLIGHT == 0)
            await(other, &other->received, side->sent);
    }
    finish_frames();
    REQUIRE(breaks > 0 && read_count(&sides[0], &sides[0].failures) + read_count(&sides[1], &sides[1].failures) == 0,
            "%zu connections were broken, and a peer may have failed", breaks);
    close_both();
}

static void more_than_a_window_waits_its_turn(void)
{
    uint64_t seed = 2;
    open_both();
    net_lock(sides[1].agent);
    for (size_t i = 0; i < (getenv("GUEST") ? 1 : 3) * NET_WINDOW_FRAMES + 100; i++)
        send_next(&sides[0], i % 1000 == 0 && !getenv("GUEST") ? NET_LONGEST_PAYLOAD : 8, &seed);
    net_unlock(sides[1].agent);
    finish_frames();
    close_both();
}

static void a_frame_beyond_a_limit_is_refused(void)
{
    static char bytes[NET_LONGEST_HEADER + 1];
    static struct iovec pieces[NET_MOST_PIECES + 1];
    const struct net_frame_params frames[] = {{.header = bytes, .header_len = sizeof bytes},
                                              {.pieces = pieces, .count = COUNT(pieces)},
                                              {.pieces = &(struct iovec){bytes, NET_LONGEST_PAYLOAD + 1}, .count = 1}};
    open_both();
    net_lock(sides[0].agent);
    for (size_t i = 0; i < COUNT(frames); i++)
        MUST_FAIL(net_send(sides[0].peer, &frames[i], NULL), LMNGR_ERR_LIMIT, "a frame may have");
    net_unlock(sides[0].agent);
    send_next(&sides[0], 1, &(uint64_t){0});
    finish_frames();
    close_both();
}

static void a_peer_that_was_given_up_learns_of_it_and_can_connect_anew(void)
{
    uint64_t seed = 3;
    open_both();
    for (uint64_t round = 1; round <= 4; round++) {
        struct side *side = &sides[round % 2];
        send_next(&sides[0], 100, &seed);
        send_next(&sides[1], 100, &seed);
        finish_frames();
        net_lock(side->agent);
        net_fail(side->peer, LMI_FAIL(LMNGR_ERR_TIMEOUT, "the test gave up"));
        MUST_FAIL(net_peer_status(side->peer), LMNGR_ERR_TIMEOUT, "the test gave up");
        net_release(side->peer);
        net_unlock(side->agent);
        MUST(call(side, net_address(sides[side == sides].agent)));
        for (int i = 0; i < 2; i++)
            await(&sides[i], &sides[i].failures, round);
        MUST(call(&sides[side == sides], net_address(side->agent)));
    }
    close_both();
}

static void an_agent_can_talk_to_itself(void)
{
    open_side(&sides[0]);
    MUST(call(&sides[0], net_address(sides[0].agent)));
    send_next(&sides[0], 100000, &(uint64_t){4});
    await(&sides[0], &sides[0].received, 1);
    await(&sides[0], &sides[0].borrowed, 0);
    net_close(sides[0].agent);
}

static void a_wrong_secret_or_a_damaged_address_connects_to_nobody(void)
{
    for (int i = 0; i < 2; i++)
        open_side(&sides[i]);
    struct net_address address = *net_address(sides[1].agent);
    address.secret.words[1] ^= 1;
    MUST_FAIL(call(&sides[0], &address), LMNGR_ERR_ARG, "damaged");
    net_address_seal(&address);
    MUST_FAIL(call(&sides[0], &address), LMNGR_ERR_PEER, "another program answers");
    net_lock(sides[1].agent);
    REQUIRE(sides[1].agent->peer_count == 0, "the caller became a peer");
    net_unlock(sides[1].agent);
    address.layout++;
    MUST_FAIL(call(&sides[0], &address), LMNGR_ERR_MISMATCH, "another release");
    address = *net_address(sides[1].agent);
    net_close(sides[1].agent);
    MUST_FAIL(call(&sides[0], &address), LMNGR_ERR_PEER, "has ended");
    net_close(sides[0].agent);
}

/* The expected values are those of the function's authors, for the key and the message 00 01 02 and so on. */
static void the_proof_is_siphash(void)
{
    const struct net_secret key = {{0x0706050403020100, 0x0f0e0d0c0b0a0908}};
    REQUIRE(net_proof(&key, key.words, 0) == 0x726fdb47dd0e0e31 && net_proof(&key, key.words, 1) == 0x93f5f5799a932462,
            "it is not");
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(frames_arrive_once_and_in_order_while_connections_break),
                                             CASE(more_than_a_window_waits_its_turn),
                                             CASE(a_frame_beyond_a_limit_is_refused),
                                             CASE(a_peer_that_was_given_up_learns_of_it_and_can_connect_anew),
                                             CASE(an_agent_can_talk_to_itself),
                                             CASE(a_wrong_secret_or_a_damaged_address_connects_to_nobody),
                                             CASE(the_proof_is_siphash)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
