/* Packets in registered blocks. A few receives are always posted, whatever the program waits for. So no peer's
 * message waits behind another's, and a provider seldom has to keep an unexpected one. */
#include "bcol/ofi/ofi.h"

#include <lmngr/fabric.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    FIRST_RECEIVES = 4,
    MOST_RECEIVES = 32,
    MOST_HELD_BLOCKS = 24,
    LONGEST_COPIED = 8192, /* a shorter fragment is not worth a block */
    FIRST_SHORT_BLOCKS = 256,
    MOST_SHORT_BLOCKS = 1 << 16,
    FIRST_LONG_BLOCKS = 4,
    MOST_LONG_BLOCKS = 72,
    COMPLETIONS_AT_ONCE = 8
};

void bcol_ofi_fail(struct ofi_endpoint *endpoint, lmngr_status status)
{
    if (endpoint->error != LMNGR_OK)
        return;
    endpoint->error = status;
    snprintf(endpoint->error_text, sizeof endpoint->error_text, "%s", lmngr_last_error());
}

lmngr_status bcol_ofi_check(const struct ofi_endpoint *endpoint)
{
    return endpoint->error == LMNGR_OK ? LMNGR_OK : lmcoll_module_error(endpoint->error, "%s", endpoint->error_text);
}

static void *require_memory(struct ofi_endpoint *endpoint, void *memory)
{
    if (!memory)
        bcol_ofi_fail(endpoint, lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory for the ofi module; free some"));
    return memory;
}

void *bcol_ofi_allocate(struct ofi_endpoint *endpoint, size_t size)
{
    return require_memory(endpoint, calloc(1, size));
}

struct ofi_peer *bcol_ofi_peer_of(struct ofi_endpoint *endpoint, int rank)
{
    struct ofi_peer **peer = &endpoint->peers[rank];
    if (!*peer && (*peer = bcol_ofi_allocate(endpoint, sizeof **peer))) {
        (*peer)->rank = rank;
        if (endpoint->addresses)
            (*peer)->address = endpoint->addresses[rank];
    }
    return *peer;
}

static void *descriptor_of(const struct ofi_endpoint *endpoint, const lmngr_block *block)
{
    return fi_mr_desc(lmngr_block_handle(block, endpoint->nc));
}

/* ---- Sending ---- */

static void free_send(struct ofi_endpoint *endpoint, struct ofi_packet *packet)
{
    struct ofi_peer *peer = packet->peer;
    struct ofi_packet **at = &peer->outgoing;
    while (*at != packet)
        at = &(*at)->next;
    *at = packet->next;
    endpoint->posted_sends -= packet->is_posted;
    peer->fragments_in_flight -= ((const struct ofi_header *)lmngr_block_addr(packet->block))->kind == OFI_DATA;
    /* What a lost peer may not have got keeps its message from finishing. */
    if (packet->link && !peer->loss)
        packet->link->in_flight--;
    lmngr_free(packet->block);
    free(packet);
}

void bcol_ofi_lose_peer(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const char *why)
{
    if (peer->loss)
        return;
    peer->loss = why;
    peer->lost_ns = ofi_now_ns();
    bcol_ofi_lifeline_close(&peer->lifeline);
    for (struct ofi_packet *packet = peer->outgoing, *next; packet; packet = next) {
        next = packet->next;
        if (!packet->is_posted)
            free_send(endpoint, packet);
    }
    /* Receives that it had begun to fill may never finish. */
    if (peer->received > 0)
        endpoint->wanted_receives += FIRST_RECEIVES;
}

static bool find_handle(struct ofi_endpoint *endpoint, struct ofi_peer *peer)
{
    if (!peer->has_handle)
        peer->has_handle = fi_av_insert(endpoint->provider.av, peer->address.name, 1, &peer->handle, 0, NULL) == 1;
    if (!peer->has_handle)
        bcol_ofi_lose_peer(endpoint, peer, "libfabric refuses its address");
    return peer->has_handle;
}

/* Returns false if some must be tried again, as they must until the provider has connected. */
static bool post_sends(struct ofi_endpoint *endpoint, struct ofi_peer *peer)
{
    if (!find_handle(endpoint, peer))
        return true;
    for (struct ofi_packet *packet = peer->outgoing; packet; packet = packet->next) {
        if (packet->is_posted)
            continue;
        if (endpoint->posted_sends == OFI_MOST_POSTED_SENDS)
            return false;
        ssize_t code = fi_tsend(endpoint->provider.ep, lmngr_block_addr(packet->block), packet->len,
                                descriptor_of(endpoint, packet->block), peer->handle, peer->address.key, packet);
        if (code == -FI_EAGAIN)
            return false;
        if (code != 0) {
            bcol_ofi_lose_peer(endpoint, peer, bcol_ofi_library.strerror((int)-code));
            return true;
        }
        packet->is_posted = true;
        endpoint->posted_sends++;
    }
    return true;
}

static void post_waiting_sends(struct ofi_endpoint *endpoint)
{
    for (struct ofi_peer **at = &endpoint->waiting, *peer; (peer = *at);) {
        peer->is_waiting = !peer->loss && !post_sends(endpoint, peer);
        if (peer->is_waiting)
            at = &peer->next_waiting;
        else
            *at = peer->next_waiting;
    }
}

static struct ofi_packet *make_send(struct ofi_endpoint *endpoint, bool may_wait, size_t len)
{
    lmngr_block *block;
    lmngr_status status = lmngr_alloc(len <= OFI_SHORT_PACKET ? endpoint->short_blocks : endpoint->long_blocks, &block);
    if (status != LMNGR_OK) {
        if (status != LMNGR_ERR_EXHAUSTED || !may_wait)
            bcol_ofi_fail(endpoint, status);
        return NULL;
    }
    struct ofi_packet *packet = bcol_ofi_allocate(endpoint, sizeof *packet);
    if (!packet) {
        lmngr_free(block);
        return NULL;
    }
    packet->block = block;
    packet->len = len;
    return packet;
}

bool bcol_ofi_send(struct ofi_endpoint *endpoint, struct ofi_peer *peer, struct ofi_link *link,
                   struct ofi_header header, const void *body, size_t len)
{
    struct ofi_packet *packet = peer->loss ? NULL : make_send(endpoint, link != NULL, sizeof header + len);
    if (!packet)
        return false;
    header.rank = endpoint->rank;
    header.received = peer->received;
    char *bytes = lmngr_block_addr(packet->block);
    memcpy(bytes, &header, sizeof header);
    if (len > 0)
        memcpy(bytes + sizeof header, body, len);

    packet->peer = peer;
    packet->link = link;
    peer->sent += header.kind == OFI_DATA || header.kind == OFI_FAILURE;
    if (link) {
        link->in_flight++;
        peer->fragments_in_flight++;
    }
    struct ofi_packet **end = &peer->outgoing;
    while (*end)
        end = &(*end)->next;
    *end = packet;
    if (!peer->is_waiting && !post_sends(endpoint, peer)) {
        peer->is_waiting = true;
        peer->next_waiting = endpoint->waiting;
        endpoint->waiting = peer;
    }
    return true;
}

/* ---- Receiving ---- */

static lmngr_status add_receive(struct ofi_endpoint *endpoint)
{
    lmngr_status status = lmngr_alloc(endpoint->receive_blocks, &endpoint->receives[endpoint->receive_count].block);
    endpoint->receive_count += status == LMNGR_OK;
    return status;
}

static void post_receives(struct ofi_endpoint *endpoint)
{
    if (endpoint->receive_count < endpoint->wanted_receives && endpoint->receive_count < MOST_RECEIVES)
        add_receive(endpoint);
    for (size_t i = 0; i < endpoint->receive_count; i++) {
        struct ofi_packet *receive = &endpoint->receives[i];
        if (receive->is_posted)
            continue;
        ssize_t code =
            fi_trecv(endpoint->provider.ep, lmngr_block_addr(receive->block), OFI_LONG_PACKET,
                     descriptor_of(endpoint, receive->block), FI_ADDR_UNSPEC, endpoint->address.key, 0, receive);
        if (code != 0 && code != -FI_EAGAIN)
            bcol_ofi_fail(endpoint, bcol_ofi_provider_error(&endpoint->provider, "fi_trecv", code));
        receive->is_posted = code == 0;
    }
}

struct ofi_fragment *bcol_ofi_fragment_take(struct ofi_endpoint *endpoint, struct ofi_packet *receive)
{
    const char *body = (const char *)lmngr_block_addr(receive->block) + sizeof(struct ofi_header);
    size_t len = receive->len - sizeof(struct ofi_header);
    lmngr_block *fresh = NULL;
    bool holds = len > LONGEST_COPIED && endpoint->held_blocks < MOST_HELD_BLOCKS &&
                 lmngr_alloc(endpoint->receive_blocks, &fresh) == LMNGR_OK;
    struct ofi_fragment *fragment = require_memory(endpoint, malloc(sizeof *fragment + (holds ? 0 : len)));
    if (!fragment) {
        if (holds)
            lmngr_free(fresh);
        return NULL;
    }
    *fragment = (struct ofi_fragment){.block = holds ? receive->block : NULL, .bytes = body, .len = len};
    if (holds) {
        receive->block = fresh;
        endpoint->held_blocks++;
    } else {
        fragment->bytes = memcpy(fragment->copy, body, len);
    }
    return fragment;
}

void bcol_ofi_fragment_free(struct ofi_endpoint *endpoint, struct ofi_fragment *fragment)
{
    if (fragment->block) {
        lmngr_free(fragment->block);
        endpoint->held_blocks--;
    }
    free(fragment);
}

static void dispatch(struct ofi_endpoint *endpoint, struct ofi_packet *receive)
{
    const struct ofi_header *header = lmngr_block_addr(receive->block);
    const void *body = header + 1;
    if (receive->len < sizeof *header || header->rank < 0 || header->rank >= endpoint->size)
        return;
    struct ofi_peer *peer = bcol_ofi_peer_of(endpoint, header->rank);
    if (!peer)
        return;
    if (ofi_is_before(peer->acknowledged, header->received))
        peer->acknowledged = header->received;
    switch (header->kind) {
    case OFI_DATA:
        peer->received++;
        bcol_ofi_receive_data(endpoint, header, receive);
        break;
    case OFI_CREDIT:
        bcol_ofi_receive_credit(endpoint, header);
        break;
    case OFI_HELLO:
        memcpy(&peer->address, body, sizeof peer->address);
        /* fall through */
    case OFI_PROBE:
        bcol_ofi_receive_probe(endpoint, peer, header);
        break;
    case OFI_STATUS:
        bcol_ofi_receive_status(endpoint, peer, header, body);
        break;
    case OFI_FAILURE:
        peer->received++;
        bcol_ofi_receive_failure(endpoint, header, *(const lmcoll_failure *)body);
        break;
    default:
        break;
    }
}

/* ---- Completing ---- */

static void complete(struct ofi_endpoint *endpoint, const struct fi_cq_msg_entry *entry)
{
    struct ofi_packet *packet = entry->op_context;
    endpoint->completions++;
    if (packet->peer) {
        free_send(endpoint, packet);
        return;
    }
    packet->is_posted = false;
    packet->len = entry->len;
    dispatch(endpoint, packet);
}

/* A failed receive does not say whose it was. Its sender is found out by liveness.c. */
static void complete_with_error(struct ofi_endpoint *endpoint)
{
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(endpoint->provider.cq, &entry, 0) != 1 || !entry.op_context)
        return;
    struct ofi_packet *packet = entry.op_context;
    if (packet->peer) {
        bcol_ofi_lose_peer(endpoint, packet->peer, bcol_ofi_library.strerror(abs(entry.err)));
        free_send(endpoint, packet);
    } else {
        packet->is_posted = false;
    }
}

void bcol_ofi_progress(struct ofi_endpoint *endpoint)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_AT_ONCE];
    endpoint->polls++;
    ssize_t count = fi_cq_read(endpoint->provider.cq, entries, COMPLETIONS_AT_ONCE);
    for (ssize_t i = 0; i < count; i++)
        complete(endpoint, &entries[i]);
    if (count == -FI_EAVAIL)
        complete_with_error(endpoint);
    else if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR)
        bcol_ofi_fail(endpoint, bcol_ofi_provider_error(&endpoint->provider, "fi_cq_read", count));
    post_receives(endpoint);
    post_waiting_sends(endpoint);
}

/* ---- Setting up ---- */

static lmngr_status open_pool(const struct ofi_endpoint *endpoint, size_t block_size, size_t first, size_t most,
                              lmngr_pool **pool)
{
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = block_size,
                                 .list_size = first,
                                 .max_list_size = most,
                                 .alignment = 64,
                                 .huge_pages = LMNGR_HUGE_OFF,
                                 /* A provider that fetches long messages by reading adds that right itself. */
                                 .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE};
    lmngr_status status = lmngr_create(&params, pool);
    if (status == LMNGR_OK)
        status = lmngr_append_nc(*pool, endpoint->nc);
    return status == LMNGR_OK ? lmngr_init(*pool) : status;
}

lmngr_status bcol_ofi_packets_open(struct ofi_endpoint *endpoint)
{
    const struct ofi_provider *provider = &endpoint->provider;
    const lmngr_fabric_params params = {.struct_size = sizeof params, .ep = provider->ep};
    lmngr_status status = lmngr_nc_from_domain(provider->domain, provider->info, &params, &endpoint->nc);
    if (status == LMNGR_OK)
        status = open_pool(endpoint, OFI_SHORT_PACKET, FIRST_SHORT_BLOCKS, MOST_SHORT_BLOCKS, &endpoint->short_blocks);
    if (status == LMNGR_OK)
        status = open_pool(endpoint, OFI_LONG_PACKET, FIRST_LONG_BLOCKS, MOST_LONG_BLOCKS, &endpoint->long_blocks);
    if (status == LMNGR_OK)
        status = open_pool(endpoint, OFI_LONG_PACKET, FIRST_RECEIVES, MOST_RECEIVES + MOST_HELD_BLOCKS,
                           &endpoint->receive_blocks);
    if (status == LMNGR_OK &&
        !(endpoint->receives = bcol_ofi_allocate(endpoint, MOST_RECEIVES * sizeof(struct ofi_packet))))
        status = bcol_ofi_check(endpoint);
    endpoint->wanted_receives = FIRST_RECEIVES;
    while (status == LMNGR_OK && endpoint->receive_count < FIRST_RECEIVES)
        status = add_receive(endpoint);
    if (status != LMNGR_OK)
        return status;
    post_receives(endpoint);
    return bcol_ofi_check(endpoint);
}

void bcol_ofi_packets_close(struct ofi_endpoint *endpoint)
{
    bcol_ofi_provider_stop(&endpoint->provider);
    for (int rank = 0; endpoint->peers && rank < endpoint->size; rank++) {
        struct ofi_peer *peer = endpoint->peers[rank];
        for (struct ofi_packet *packet = peer ? peer->outgoing : NULL, *next; packet; packet = next) {
            next = packet->next;
            free_send(endpoint, packet);
        }
        if (peer)
            bcol_ofi_lifeline_close(&peer->lifeline);
        free(peer);
    }
    for (size_t i = 0; i < endpoint->receive_count; i++)
        lmngr_free(endpoint->receives[i].block);
    free(endpoint->receives);
    if (endpoint->receive_blocks)
        lmngr_destroy(endpoint->receive_blocks);
    if (endpoint->long_blocks)
        lmngr_destroy(endpoint->long_blocks);
    if (endpoint->short_blocks)
        lmngr_destroy(endpoint->short_blocks);
    if (endpoint->nc)
        lmngr_nc_destroy(endpoint->nc);
}
