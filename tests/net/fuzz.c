/* libFuzzer's entry point for all that an agent parses: addresses, handshakes, frames, and the collectives' headers in
 * them. The input's first byte says which. No socket is opened: the streams are those of a driver that drops its bytes.
 */
#include "bcol/net/state.h"
#include "net/agent/agent.h"
#include "net/tcp/interfaces.h"
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static size_t take_all(struct net_stream *stream, const struct iovec *pieces, size_t count)
{
    (void)stream;
    return net_total(pieces, count);
}

static void free_stream(struct net_stream *stream)
{
    free(stream);
}

static const struct net_driver sink = {
    .name = "sink", .patience_ns = NET_SECOND, .write = take_all, .disconnect = free_stream};

/* The checksum is mended, or nothing would get past it. */
static void read_address(const uint8_t *data, size_t size)
{
    static const struct tcp_interfaces own = {.are_named = true, .rails = 1, .count = 1};
    struct net_address address = {0};
    const struct tcp_local *from;
    net_address_read(data, size, &address);
    memcpy(&address, data, lmi_min(size, sizeof address));
    net_address_seal(&address);
    if (net_address_read(&address, sizeof address, &address) != LMNGR_OK)
        return;
    if (strlen(address.name) >= sizeof address.name)
        abort();
    for (unsigned nth = 0; net_tcp_candidate(&own, &address, 0, nth, &from); nth++)
        if (nth == NET_MOST_IPS)
            abort();
}

/* Gives a caller's frame the right proof, as an agent that knows the secret would. */
static void mend_proof(struct net_connection *conn, uint8_t *bytes, size_t len)
{
    struct net_join join;
    const uint64_t words[][3] = {{NET_JOIN, 0, 0}, {NET_KINDS, 0, 0}, {NET_KINDS + 1, 0, 0}};
    if (conn->stage != NET_AWAITS_JOIN || conn->have > 0 || len < sizeof(struct net_wire) + sizeof join)
        return;
    memcpy(&join, bytes + sizeof(struct net_wire), sizeof join);
    net_address_of_rank(&join.address, join.address.id % 4, 1);
    net_address_seal(&join.address);
    join.proof = net_proof(&conn->agent->address.secret, words[0], 3);
    for (int i = 0; i < 2; i++)
        join.address.secret.words[i] ^= net_proof(&conn->agent->address.secret, words[1 + i], 3);
    memcpy(bytes + sizeof(struct net_wire), &join, sizeof join);
}

static struct net_connection *add_connection(struct net_agent *agent, struct net_peer *peer, unsigned rail,
                                             enum net_stage stage)
{
    struct net_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        abort();
    stream->network = &agent->slots[NET_BY_TCP].network;
    stream->rail = rail;
    struct net_connection *conn = net_add_connection(agent, peer, stream, stage);
    conn->is_ours = stage == NET_AWAITS_CHALLENGE || stage == NET_AWAITS_WELCOME;
    if (stage == NET_UP)
        net_bring_up(conn);
    return conn;
}

/* The input is runs of bytes, each after two that give its length and which of two connections it comes on. */
static void feed(struct net_connection *conns[2], const uint8_t *data, size_t size)
{
    for (size_t at = 2, len; at < size; at += 2 + len) {
        uint8_t run[1024];
        struct net_connection *conn = conns[data[at - 1] & 1];
        len = lmi_min((size_t)data[at - 2] + (data[at - 1] & 6U) * 128, size - at);
        memcpy(run, data + at, len);
        mend_proof(conn, run, len);
        net_input(conn, (const char *)run, len);
    }
}

static void receive_all(lmcoll_message *message)
{
    const char *bytes;
    for (size_t len; bcol_net_peek(message, &bytes, &len) == LMNGR_OK; bcol_net_release(message)) {
        if (len == 0 || len > message->sent_len - message->done)
            abort();
        free(memcpy(malloc(len), bytes, len));
        if ((message->done += len) == message->sent_len) {
            bcol_net_release(message);
            return;
        }
    }
}

static void read_frames(enum net_stage stage, const uint8_t *data, size_t size)
{
    static const lmcoll_setup setup = {.size = 4};
    struct net_hub *hub = calloc(1, sizeof *hub);
    struct net_endpoint *endpoint = &(struct net_endpoint){.setup = &setup, .hub = hub};
    struct net_peer *peer;
    lmcoll_port *port;
    lmcoll_message message = {.data = malloc(100), .len = 100};
    if (!hub || !bcol_net_table_open(&hub->table))
        abort();
    struct net_agent *agent = endpoint->agent = hub->agent = calloc(1, sizeof *agent);
    if (!agent)
        abort();
    agent->params = (struct net_params){.handlers = &bcol_net_handlers, .arg = hub, .size = setup.size};
    agent->take_control = net_take_control;
    agent->epoll_fd = agent->wake_fd = -1;
    agent->next_tick_ns = UINT64_MAX;
    agent->slots[NET_BY_TCP].network = (struct net_network){.driver = &sink, .rails = 2};
    agent->carriers = NET_TCP;
    if (bcol_net_port_open(&endpoint->base, &(struct bcol_port_setup){0}, &port) || bcol_net_port_start(port, 1) ||
        bcol_net_link_open(port, 1, &message.link) || bcol_net_peer(endpoint, 1, &peer))
        abort();
    receive_all(&message);
    net_lock(agent);
    bool is_stranger = stage == NET_AWAITS_HELLO || stage == NET_AWAITS_JOIN;
    feed((struct net_connection *[]){add_connection(agent, is_stranger ? NULL : peer, 0, stage),
                                     add_connection(agent, peer, 1, NET_UP)},
         data, size);
    net_unlock(agent);
    if (message.done == 0)
        receive_all(&message);
    bcol_net_port_close(port);
    net_close(agent);
    bcol_net_free_ports(hub);
    free(message.data);
    free(hub);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const enum net_stage stages[] = {NET_UP, NET_AWAITS_HELLO, NET_AWAITS_CHALLENGE, NET_AWAITS_JOIN,
                                            NET_AWAITS_WELCOME};
    size_t which = size > 0 ? data[0] % (LMI_COUNT(stages) + 1) : 0;
    if (size > 0 && which < LMI_COUNT(stages))
        read_frames(stages[which], data + 1, size - 1);
    else if (size > 0)
        read_address(data + 1, size - 1);
    return 0;
}
