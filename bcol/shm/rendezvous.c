#include "bcol/shm/rendezvous.h"

#include "bcol/shm/ring.h"
#include "bcol/shm/single_copy.h"

enum {
    /* Below this, waiting for the receiver costs more than a second copy. */
    SHORTEST_MAPPED_OFFER = 16 * 1024,
    SLICE_BYTES = 256 * 1024,
    LONGEST_READ = 4 << 20,
    PAGE_BYTES = 4096
};

static uint64_t answer_to(uint64_t offer, enum shm_answer answer)
{
    return offer << 8 | answer;
}

/* Acquires the receipt's other fields, or the pushed bytes; pairs with the stores of `answer` below. */
static enum shm_answer read_answer(struct shm_receipt *receipt, uint64_t offer)
{
    uint64_t word = atomic_load_explicit(&receipt->answer, memory_order_acquire);
    return word >> 8 == offer ? (enum shm_answer)(word & 0xff) : SHM_UNANSWERED;
}

static bool change_answer(struct shm_receipt *receipt, uint64_t offer, enum shm_answer from, enum shm_answer to)
{
    uint64_t expected = answer_to(offer, from);
    return atomic_compare_exchange_strong(&receipt->answer, &expected, answer_to(offer, to));
}

bool bcol_shm_offer(struct shm_link *link, lmcoll_message *message)
{
    bool by_single_copy =
        bcol_hints(message)->single_copy && !atomic_load_explicit(&link->peer->refuses_private, memory_order_relaxed);
    if (!by_single_copy && message->len < SHORTEST_MAPPED_OFFER)
        return false;
    struct shm_buffer source = bcol_shm_describe_buffer(message->data, message->len);
    if (!by_single_copy && source.region_len == 0)
        return false;
    struct shm_line *line = link->out.next;
    line->rendezvous.message_len = message->len;
    line->rendezvous.source = source;
    shm_publish(&link->out, line, shm_next_flag(&link->out, SHM_RENDEZVOUS, message->signature));
    message->state = SHM_OFFERED;
    return true;
}

static bool write_range(struct shm_link *link, const lmcoll_message *message, size_t from, size_t len)
{
    struct shm_buffer target = link->reader.receipt->target;
    struct shm_mapping *mapping;
    char *mapped = bcol_shm_map(link->port->endpoint, link->peer, &target, message->len, &mapping);
    if (!mapped)
        return bcol_shm_write_peer(link->peer, target.address + from, message->data + from, len);
    bcol_copy_bytes(mapped + from, message->data + from, len, bcol_hints(message)->streaming);
    bcol_shm_unmap(link->port->endpoint, mapping);
    return true;
}

/* A slice at a time, so that pushes to several peers read their source while it is in cache. */
static enum shm_answer push_slice(struct shm_link *link, lmcoll_message *message)
{
    size_t from = lmi_max(link->reader.receipt->from, message->done);
    if (from >= message->len)
        return SHM_NOT_PUSHED;
    size_t len = lmi_min(message->len - from, SLICE_BYTES);
    if (!write_range(link, message, from, len))
        return SHM_NOT_PUSHED;
    message->done = from + len;
    return message->done == message->len ? SHM_PUSHED : SHM_ASKED;
}

lmngr_status bcol_shm_serve_rendezvous(struct shm_link *link, lmcoll_message *message)
{
    struct shm_receipt *receipt = link->reader.receipt;
    /* In this order, since a refusal is written before the offer is taken. */
    bool taken = shm_is_taken(&link->out, link->out.sent);
    enum shm_answer answer = read_answer(receipt, link->out.sent);
    if (taken && (answer == SHM_REFUSED || answer == SHM_REFUSED_ALL)) {
        size_t from = receipt->from;
        if (from >= message->len)
            return bcol_shm_bad_line(link);
        if (answer == SHM_REFUSED_ALL)
            atomic_store_explicit(&link->peer->refuses_private, true, memory_order_relaxed);
        message->done = from;
        message->state = SHM_STAGING;
        return LMNGR_PENDING;
    }
    if (taken)
        return LMNGR_OK;
    if (answer == SHM_ASKED && change_answer(receipt, link->out.sent, SHM_ASKED, SHM_PUSHING)) {
        change_answer(receipt, link->out.sent, SHM_PUSHING, push_slice(link, message));
        shm_notify(link->reader.area);
    }
    return LMNGR_PENDING;
}

static lmngr_status refuse(struct shm_link *link, lmcoll_message *message)
{
    bool refuses_all = atomic_load_explicit(&link->peer->unreadable, memory_order_relaxed);
    bcol_shm_finish_rendezvous(link, message);
    link->in.receipt->from = message->done;
    atomic_store_explicit(&link->in.receipt->answer,
                          answer_to(link->in.taken + 1, refuses_all ? SHM_REFUSED_ALL : SHM_REFUSED),
                          memory_order_release);
    shm_take(link, &link->in);
    return LMNGR_PENDING;
}

static bool read_range(struct shm_link *link, const lmcoll_message *message, size_t from, size_t len)
{
    if (link->mapped_source)
        bcol_copy_bytes(message->data + from, link->mapped_source + from, len, bcol_hints(message)->streaming);
    return link->mapped_source || len == 0 ||
           bcol_shm_read_peer(link->peer, message->data + from, link->source.address + from, len);
}

/* The bytes that the receiver copies when the sender helps. */
static size_t own_share(const lmcoll_message *message)
{
    return lmi_align_down(message->sent_len - message->sent_len / bcol_hints(message)->sender_share, PAGE_BYTES);
}

static void ask_for_help(struct shm_link *link, lmcoll_message *message)
{
    struct shm_buffer target = bcol_shm_describe_buffer(message->data, message->sent_len);
    /* A system call is no help against a plain copy. */
    if (link->mapped_source && target.region_len == 0)
        return;
    link->in.receipt->target = target;
    link->in.receipt->from = own_share(message);
    atomic_store_explicit(&link->in.receipt->answer, answer_to(link->in.taken + 1, SHM_ASKED), memory_order_release);
    shm_notify(link->reader.area);
    link->own_share_read = read_range(link, message, 0, own_share(message));
    message->state = SHM_HELPED;
}

static void accept(struct shm_link *link, lmcoll_message *message)
{
    link->source = link->in.next->rendezvous.source;
    link->mapped_source =
        bcol_shm_map(link->port->endpoint, link->peer, &link->source, message->sent_len, &link->mapping);
    message->state = SHM_READING;
    if (bcol_hints(message)->sender_share > 0)
        ask_for_help(link, message);
}

static lmngr_status await_help(struct shm_link *link, lmcoll_message *message)
{
    enum shm_answer answer = read_answer(link->in.receipt, link->in.taken + 1);
    if (answer != SHM_PUSHED && answer != SHM_NOT_PUSHED)
        return LMNGR_PENDING;
    size_t rest = own_share(message);
    if (answer == SHM_PUSHED)
        bcol_shm_note_written(message->data + rest, message->sent_len - rest);
    if (link->own_share_read && (answer == SHM_PUSHED || read_range(link, message, rest, message->sent_len - rest)))
        return LMNGR_OK;
    return refuse(link, message);
}

lmngr_status bcol_shm_peek_rendezvous(struct shm_link *link, lmcoll_message *message, const char **bytes, size_t *len)
{
    if (message->state == SHM_NEW) {
        if (message->done != 0 || message->sent_len <= BCOL_SHORT_BYTES)
            return bcol_shm_bad_line(link);
        /* The library rejects what does not fit, by its envelope. */
        if (message->sent_len > message->len)
            return LMNGR_OK;
        accept(link, message);
    }
    *bytes = message->data + message->done;
    *len = message->sent_len - message->done;
    if (message->state == SHM_HELPED)
        return await_help(link, message);
    if (link->mapped_source) {
        *bytes = link->mapped_source + message->done;
        return LMNGR_OK;
    }
    /* An operand is folded while it is still in cache. */
    *len = lmi_min(*len, bcol_hints(message)->is_operand ? SLICE_BYTES : LONGEST_READ);
    return read_range(link, message, message->done, *len) ? LMNGR_OK : refuse(link, message);
}

void bcol_shm_finish_rendezvous(struct shm_link *link, lmcoll_message *message)
{
    if (link->mapped_source)
        bcol_shm_unmap(link->port->endpoint, link->mapping);
    link->mapped_source = NULL;
    message->state = SHM_NEW;
}

void bcol_shm_abandon_rendezvous(struct shm_link *link, lmcoll_message *message)
{
    uint64_t offer = link->in.taken + 1;
    /* Between slices the answer is SHM_ASKED again, and only withdrawing it stops the sender. */
    while (message->state == SHM_HELPED && !change_answer(link->in.receipt, offer, SHM_ASKED, SHM_NOT_PUSHED)) {
        enum shm_answer answer = read_answer(link->in.receipt, offer);
        if ((answer != SHM_PUSHING && answer != SHM_ASKED) || !lmngr_shm_owner_alive(&link->peer->address.beacon))
            break;
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    bcol_shm_finish_rendezvous(link, message);
}
