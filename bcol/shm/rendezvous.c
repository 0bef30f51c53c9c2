#include "bcol/shm/rendezvous.h"

#include "bcol/shm/ring.h"
#include "bcol/shm/tuner.h"
#include <unistd.h>

enum {
    /* Below this, waiting for the receiver costs more than a second copy. */
    SHORTEST_MAPPED = 16 * 1024,
    SLICE_BYTES = 256 * 1024,
    LONGEST_READ = 4 << 20,
    PAGE_BYTES = 4096
};

static uint64_t answer_to(uint64_t line, enum shm_answer answer)
{
    return line << 8 | answer;
}

/* Acquires the ack's other fields, or the pushed bytes; pairs with the stores of `answer` below. */
static enum shm_answer read_answer(struct shm_ack *ack, uint64_t line)
{
    uint64_t word = atomic_load_explicit(&ack->answer, memory_order_acquire);
    return word >> 8 == line ? (enum shm_answer)(word & 0xff) : SHM_UNANSWERED;
}

static bool change_answer(struct shm_ack *ack, uint64_t line, enum shm_answer from, enum shm_answer to)
{
    uint64_t expected = answer_to(line, from);
    return atomic_compare_exchange_strong(&ack->answer, &expected, answer_to(line, to));
}

bool bcol_shm_start_rendezvous(struct shm_link *link, lmcoll_message *message, bool by_single_copy)
{
    by_single_copy = by_single_copy && !atomic_load_explicit(&link->peer->refuses_private, memory_order_relaxed);
    if (!by_single_copy && message->len < SHORTEST_MAPPED)
        return false;
    struct net_local_buffer source = net_local_describe(message->data, message->len);
    if (!by_single_copy && source.region_len == 0)
        return false;
    struct shm_line *line = link->out.next;
    line->rendezvous.message_len = message->len;
    line->rendezvous.source = source;
    line->rendezvous.stamp = shm_stamp_now(link, message);
    shm_publish(&link->out, line, shm_next_flag(&link->out, SHM_RENDEZVOUS, message->signature));
    message->state = SHM_IN_RENDEZVOUS;
    return true;
}

static char *map_buffer(struct shm_link *link, const struct net_local_buffer *buffer, size_t len,
                        struct net_local_mapping **mapping)
{
    return net_local_map(&link->port->endpoint->mappings, &link->peer->process, buffer, len, shm_timeout_ms(link->port),
                         mapping);
}

/* A slice at a time, so that pushes to several peers read their source while it is in cache. The area shows the slice
 * before the answer becomes SHM_PUSHING, so that the receiver can always withdraw it. */
static void push_slice(struct shm_link *link, lmcoll_message *message)
{
    struct shm_ack *ack = link->reader.ack;
    struct shm_push *push = &link->port->area->push;
    const struct net_local_buffer target = ack->target;
    size_t from = lmi_min(lmi_max(ack->from, message->done), message->len);
    size_t len = lmi_min(message->len - from, SLICE_BYTES);
    struct net_local_mapping *mapping;
    char *mapped = map_buffer(link, &target, message->len, &mapping);
    atomic_store_explicit(&push->address, target.address + from, memory_order_relaxed);
    atomic_store_explicit(&push->len, len, memory_order_relaxed);
    atomic_store_explicit(&push->thread, mapped ? 0 : gettid(), memory_order_relaxed);
    if (change_answer(ack, link->out.sent, SHM_ASKED, SHM_PUSHING)) {
        if (mapped)
            bcol_copy_bytes(mapped + from, message->data + from, len, bcol_hints(message)->streaming);
        bool is_written =
            len > 0 && (mapped || net_local_write(&link->peer->process, (const void *)push, message->data + from, len));
        message->done = is_written ? from + len : message->done;
        enum shm_answer answer = !is_written ? SHM_NOT_PUSHED : from + len == message->len ? SHM_PUSHED : SHM_ASKED;
        if (!change_answer(ack, link->out.sent, SHM_PUSHING, answer))
            change_answer(ack, link->out.sent, SHM_WITHDRAWN, SHM_NOT_PUSHED);
        shm_notify(link->reader.asleep);
    }
    if (mapped)
        net_local_unmap(&link->port->endpoint->mappings, mapping);
}

lmngr_status bcol_shm_serve_rendezvous(struct shm_link *link, lmcoll_message *message)
{
    struct shm_ack *ack = link->reader.ack;
    /* In this order, since a refusal is written before the line is taken. */
    bool taken = shm_is_taken(&link->out, link->out.sent);
    enum shm_answer answer = read_answer(ack, link->out.sent);
    if (taken && (answer == SHM_REFUSED || answer == SHM_REFUSED_ALL)) {
        size_t from = ack->from;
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
    if (answer == SHM_ASKED)
        push_slice(link, message);
    return LMNGR_PENDING;
}

static lmngr_status refuse(struct shm_link *link, lmcoll_message *message)
{
    bool refuses_all = atomic_load_explicit(&link->peer->process.unreadable, memory_order_relaxed);
    bcol_shm_finish_rendezvous(link, message);
    link->in.ack->from = message->done;
    atomic_store_explicit(&link->in.ack->answer,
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
           net_local_read(&link->peer->process, message->data + from, link->source.address + from, len);
}

/* The bytes that the receiver copies when the sender helps. */
static size_t own_share(const lmcoll_message *message)
{
    return lmi_align_down(message->sent_len - message->sent_len / bcol_hints(message)->sender_share, PAGE_BYTES);
}

static void ask_for_help(struct shm_link *link, lmcoll_message *message)
{
    /* A plain copy into our buffer cannot be withdrawn, so a sender that is stopped in one would outlast the timeout.
     */
    struct net_local_buffer target = shm_timeout_ms(link->port) > 0
                                         ? (struct net_local_buffer){.address = (uintptr_t)message->data}
                                         : net_local_describe(message->data, message->sent_len);
    /* A system call is no help against a plain copy. */
    if (link->mapped_source && target.region_len == 0)
        return;
    link->in.ack->target = target;
    link->in.ack->from = own_share(message);
    atomic_store_explicit(&link->in.ack->answer, answer_to(link->in.taken + 1, SHM_ASKED), memory_order_release);
    shm_notify(link->reader.asleep);
    link->own_share_read = read_range(link, message, 0, own_share(message));
    message->state = SHM_HELPED;
}

static void accept(struct shm_link *link, lmcoll_message *message)
{
    link->source = link->in.next->rendezvous.source;
    link->mapped_source = map_buffer(link, &link->source, message->sent_len, &link->mapping);
    message->state = SHM_READING;
    if (bcol_hints(message)->sender_share > 0)
        ask_for_help(link, message);
}

static lmngr_status await_help(struct shm_link *link, lmcoll_message *message)
{
    enum shm_answer answer = read_answer(link->in.ack, link->in.taken + 1);
    if (answer != SHM_PUSHED && answer != SHM_NOT_PUSHED)
        return LMNGR_PENDING;
    size_t rest = own_share(message);
    if (answer == SHM_PUSHED)
        net_local_note_written(message->data + rest, message->sent_len - rest);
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
        net_local_unmap(&link->port->endpoint->mappings, link->mapping);
    link->mapped_source = NULL;
    message->state = SHM_NEW;
}

/* Returns once the sender cannot write to our buffer any more. A sender that is stopped is either past its system call
 * or will find that call emptied. If it has gone on to a push for another rank, that rank reads the bytes itself. */
static void withdraw_request(struct shm_link *link)
{
    struct shm_ack *ack = link->in.ack;
    struct shm_push *push = &link->area->push;
    uint64_t line = link->in.taken + 1;
    /* The sender goes back and forth between these two answers. */
    for (enum shm_answer answer; (answer = read_answer(ack, line)) == SHM_ASKED || answer == SHM_PUSHING;)
        change_answer(ack, line, answer, answer == SHM_ASKED ? SHM_NOT_PUSHED : SHM_WITHDRAWN);
    if (read_answer(ack, line) != SHM_WITHDRAWN)
        return;
    int thread = atomic_load(&push->thread);
    atomic_store(&push->len, 0);
    while (read_answer(ack, line) == SHM_WITHDRAWN && shm_is_alive(link->peer) &&
           !(thread != 0 && net_local_is_stopped(&link->peer->process, thread)))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

void bcol_shm_abandon_rendezvous(struct shm_link *link, lmcoll_message *message)
{
    if (message->state == SHM_HELPED)
        withdraw_request(link);
    bcol_shm_finish_rendezvous(link, message);
}
