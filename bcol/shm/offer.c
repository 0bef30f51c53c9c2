#include "bcol/shm/offer.h"

#include "bcol/copy.h"
#include "bcol/shm/mailbox.h"
#include "bcol/shm/reach.h"

enum {
    /* Below this, waiting for the receiver costs more than a second copy. */
    SHORTEST_MAPPED_OFFER = 16 * 1024,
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
    bool by_single_copy = message->len >= link->port->way.single_copy_from &&
                          !atomic_load_explicit(&link->peer->refuses_private, memory_order_relaxed);
    if (!by_single_copy && message->len < SHORTEST_MAPPED_OFFER)
        return false;
    struct shm_place place = bcol_shm_place_of(message->data, message->len);
    if (!by_single_copy && place.region_len == 0)
        return false;
    struct shm_line *line = shm_next_line(link);
    line->offer.place = place;
    line->offer.len = message->len;
    shm_publish(link, line, shm_next_flag(link, SHM_OFFER));
    message->state = SHM_OFFERED;
    return true;
}

static bool write_range(struct shm_link *link, const lmcoll_message *message, size_t from, size_t len)
{
    struct shm_place target = link->peer_receipt->target;
    struct shm_mapping *mapping;
    char *mapped = bcol_shm_map(link->port->endpoint, link->peer, &target, message->len, &mapping);
    if (!mapped)
        return bcol_shm_write_peer(link->peer, target.address + from, message->data + from, len);
    bcol_copy_bytes(mapped + from, message->data + from, len, message->streaming);
    bcol_shm_unmap(link->port->endpoint, mapping);
    return true;
}

/* A slice at a time, so that pushes to several peers read their source while it is in cache. */
static enum shm_answer push_slice(struct shm_link *link, lmcoll_message *message)
{
    size_t from = lmi_max(link->peer_receipt->from, message->done);
    if (from >= message->len)
        return SHM_NOT_PUSHED;
    size_t len = lmi_min(message->len - from, BCOL_SHM_SLICE_BYTES);
    if (!write_range(link, message, from, len))
        return SHM_NOT_PUSHED;
    message->done = from + len;
    return message->done == message->len ? SHM_PUSHED : SHM_ASKED;
}

lmngr_status bcol_shm_serve_offer(struct shm_link *link, lmcoll_message *message)
{
    struct shm_receipt *receipt = link->peer_receipt;
    /* In this order, since a refusal is written before the offer is taken. */
    bool taken = shm_is_taken(link, link->sent);
    enum shm_answer answer = read_answer(receipt, link->sent);
    if (taken && answer == SHM_REFUSED) {
        size_t from = receipt->from;
        if (from >= message->len)
            return bcol_shm_bad_line(link);
        atomic_store_explicit(&link->peer->refuses_private, true, memory_order_relaxed);
        message->done = from;
        message->state = SHM_STAGING;
        return LMNGR_PENDING;
    }
    if (taken)
        return LMNGR_OK;
    if (answer == SHM_ASKED && change_answer(receipt, link->sent, SHM_ASKED, SHM_PUSHING)) {
        change_answer(receipt, link->sent, SHM_PUSHING, push_slice(link, message));
        shm_notify(link);
    }
    return LMNGR_PENDING;
}

static lmngr_status refuse(struct shm_link *link, lmcoll_message *message)
{
    link->receipt->from = message->done;
    atomic_store_explicit(&link->receipt->answer, answer_to(link->taken + 1, SHM_REFUSED), memory_order_release);
    shm_take(link);
    message->state = SHM_NEW;
    return LMNGR_PENDING;
}

static bool read_range(struct shm_link *link, const lmcoll_message *message, size_t from, size_t len)
{
    if (link->mapped_source)
        bcol_copy_bytes(message->data + from, link->mapped_source + from, len, message->streaming);
    return link->mapped_source || len == 0 ||
           bcol_shm_read_peer(link->peer, message->data + from, link->source.address + from, len);
}

/* The bytes that the receiver copies when the sender helps. */
static size_t own_share(const lmcoll_message *message)
{
    return lmi_align_down(message->len - message->len / message->sender_share, PAGE_BYTES);
}

static void ask_for_help(struct shm_link *link, lmcoll_message *message)
{
    struct shm_place target = bcol_shm_place_of(message->data, message->len);
    /* A system call is no help against a plain copy. */
    if (link->mapped_source && target.region_len == 0)
        return;
    link->receipt->target = target;
    link->receipt->from = own_share(message);
    atomic_store_explicit(&link->receipt->answer, answer_to(link->taken + 1, SHM_ASKED), memory_order_release);
    shm_notify(link);
    link->own_share_read = read_range(link, message, 0, own_share(message));
    message->state = SHM_HELPED;
}

static lmngr_status accept(struct shm_link *link, lmcoll_message *message)
{
    const struct shm_line *line = shm_next_arrival(link);
    if (line->offer.len != message->len || message->done != 0)
        return bcol_shm_bad_line(link);
    link->source = line->offer.place;
    link->mapped_source = bcol_shm_map(link->port->endpoint, link->peer, &link->source, message->len, &link->mapping);
    message->state = SHM_READING;
    if (link->port->way.pushed && !message->is_operand)
        message->sender_share = 1;
    if (message->sender_share > 0)
        ask_for_help(link, message);
    return LMNGR_OK;
}

static lmngr_status await_help(struct shm_link *link, lmcoll_message *message)
{
    enum shm_answer answer = read_answer(link->receipt, link->taken + 1);
    if (answer != SHM_PUSHED && answer != SHM_NOT_PUSHED)
        return LMNGR_PENDING;
    size_t rest = own_share(message);
    if (link->own_share_read && (answer == SHM_PUSHED || read_range(link, message, rest, message->len - rest)))
        return LMNGR_OK;
    return refuse(link, message);
}

lmngr_status bcol_shm_peek_offer(struct shm_link *link, lmcoll_message *message, const char **bytes, size_t *len)
{
    if (message->state == SHM_NEW) {
        lmngr_status status = accept(link, message);
        if (status != LMNGR_OK)
            return status;
    }
    *bytes = message->data + message->done;
    *len = message->len - message->done;
    if (message->state == SHM_HELPED)
        return await_help(link, message);
    if (link->mapped_source) {
        *bytes = link->mapped_source + message->done;
        return LMNGR_OK;
    }
    /* An operand is folded while it is still in cache. */
    *len = lmi_min(*len, message->is_operand ? BCOL_SHM_SLICE_BYTES : LONGEST_READ);
    return read_range(link, message, message->done, *len) ? LMNGR_OK : refuse(link, message);
}

void bcol_shm_finish_offer(struct shm_link *link, lmcoll_message *message)
{
    if (link->mapped_source)
        bcol_shm_unmap(link->port->endpoint, link->mapping);
    link->mapped_source = NULL;
    message->state = SHM_NEW;
}

void bcol_shm_abandon_offer(struct shm_link *link, lmcoll_message *message)
{
    uint64_t offer = link->taken + 1;
    /* Between slices the answer is SHM_ASKED again, and only withdrawing it stops the sender. */
    while (message->state == SHM_HELPED && !change_answer(link->receipt, offer, SHM_ASKED, SHM_NOT_PUSHED)) {
        enum shm_answer answer = read_answer(link->receipt, offer);
        if ((answer != SHM_PUSHING && answer != SHM_ASKED) || !lmngr_shm_owner_alive(&link->peer->address.areas))
            break;
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    bcol_shm_finish_offer(link, message);
}
