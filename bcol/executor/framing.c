#include "bcol/executor/framing.h"

#include "bcol/executor/routes.h"
#include "bcol/modules.h"
#include <stdlib.h>
#include <string.h>

/* Operands are reduced where they lie, so they start as aligned as malloc() leaves the frame. */
struct header {
    _Alignas(16) uint64_t len;
    uint32_t signature, unused;
};

/* A message's state. */
enum { NEW, IN_FRAME, IN_BODY, HAS_FRAME };

struct framed_link {
    lmcoll_link base;
    lmcoll_link *inner;
    size_t frame_len;
    lmcoll_message out, in;        /* the frame or the body that is under way */
    const lmcoll_message *sending; /* the caller's message that `out` serves */
    struct header arrived;
    char *overflow; /* takes a short body that is longer than its room */
    char *in_frame;
    _Alignas(16) char out_frame[];
};

static struct framed_link *link_of(const lmcoll_message *message)
{
    return (struct framed_link *)message->link;
}

static bool fits(const struct framed_link *link, size_t len)
{
    return len <= link->frame_len - sizeof(struct header);
}

static lmcoll_message body_of(const lmcoll_message *message, char *data, size_t len)
{
    return (lmcoll_message){
        .link = link_of(message)->inner, .data = data, .len = len, .by_carrier = message->by_carrier};
}

static lmngr_status send_inner(struct framed_link *link)
{
    return bcol_judge_poll(link->inner->module, "send", link->inner->module->send(&link->out));
}

static lmngr_status peek_inner(struct framed_link *link, const char **bytes, size_t *len)
{
    lmcoll_message *in = &link->in;
    BCOL_TRY(bcol_judge_poll(link->inner->module, "peek", link->inner->module->peek(in, bytes, len)));
    BCOL_TRY(bcol_check_lent(in, in->len, *bytes, *len));
    /* A module may lend from any address, and an operation may need its operands aligned. */
    if (((uintptr_t)*bytes - in->done) % _Alignof(struct header) != 0 && *bytes != in->data + in->done)
        *bytes = memcpy(in->data + in->done, *bytes, *len);
    return LMNGR_OK;
}

static lmngr_status release_inner(struct framed_link *link)
{
    return bcol_judge(link->inner->module, "release", link->inner->module->release(&link->in));
}

static lmngr_status framed_send(lmcoll_message *message)
{
    struct framed_link *link = link_of(message);
    if (message->state == NEW) {
        memcpy(link->out_frame, &(struct header){message->len, message->signature, 0}, sizeof(struct header));
        if (fits(link, message->len))
            memcpy(link->out_frame + sizeof(struct header), message->data, message->len);
        link->out = (lmcoll_message){.link = link->inner, .data = link->out_frame, .len = link->frame_len};
        link->sending = message;
        message->state = IN_FRAME;
    }
    if (message->state == IN_FRAME) {
        lmngr_status status = send_inner(link);
        if (status != LMNGR_OK || fits(link, message->len))
            return status;
        link->out = body_of(message, message->data, message->len);
        message->state = IN_BODY;
    }
    lmngr_status status = send_inner(link);
    message->done = link->out.done;
    return status;
}

static lmngr_status receive_frame(struct framed_link *link)
{
    for (lmcoll_message *frame = &link->in; frame->done < frame->len;) {
        const char *bytes = NULL;
        size_t len = 0;
        BCOL_TRY(peek_inner(link, &bytes, &len));
        if (bytes != frame->data + frame->done)
            memcpy(frame->data + frame->done, bytes, len);
        frame->done += len;
        BCOL_TRY(release_inner(link));
    }
    memcpy(&link->arrived, link->in_frame, sizeof link->arrived);
    return LMNGR_OK;
}

/* A long body with too little room is not received. Its envelope is lent with one byte, for the caller to reject. */
static lmngr_status expect_body(struct framed_link *link, lmcoll_message *message)
{
    size_t len = link->arrived.len;
    bool overflows = len > message->len;
    message->state = HAS_FRAME;
    if (fits(link, len) || (overflows && len > BCOL_SHORT_BYTES))
        return LMNGR_OK;
    if (overflows && !link->overflow && !(link->overflow = malloc(BCOL_SHORT_BYTES)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a message that is longer than its room; free some");
    link->in = body_of(message, overflows ? link->overflow : message->data, len);
    message->state = IN_BODY;
    return LMNGR_OK;
}

static lmngr_status framed_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct framed_link *link = link_of(message);
    if (message->state == NEW) {
        link->in = (lmcoll_message){.link = link->inner, .data = link->in_frame, .len = link->frame_len};
        link->sending = link->sending == message ? NULL : link->sending;
        message->state = IN_FRAME;
    }
    if (message->state == IN_FRAME) {
        BCOL_TRY(receive_frame(link));
        BCOL_TRY(expect_body(link, message));
    }
    message->signature = link->arrived.signature;
    message->sent_len = link->arrived.len;
    if (message->state == IN_BODY)
        return peek_inner(link, bytes, len);
    *bytes = link->in_frame + sizeof(struct header);
    *len = fits(link, message->sent_len) ? message->sent_len : 1;
    return LMNGR_OK;
}

static lmngr_status framed_release(lmcoll_message *message)
{
    struct framed_link *link = link_of(message);
    link->in.done = message->done;
    return message->state == IN_BODY ? release_inner(link) : LMNGR_OK;
}

static void framed_cancel(lmcoll_message *message)
{
    struct framed_link *link = link_of(message);
    const lmcoll_module *module = link->inner->module;
    if (module->cancel && (message->state == IN_FRAME || message->state == IN_BODY))
        module->cancel(message == link->sending ? &link->out : &link->in);
}

static bool framed_broken(lmcoll_link *link, lmcoll_failure *failure)
{
    lmcoll_link *inner = ((struct framed_link *)link)->inner;
    return inner->module->broken && inner->module->broken(inner, failure);
}

static uint64_t framed_compare_calls(lmcoll_link *link, uint64_t call)
{
    lmcoll_link *inner = ((struct framed_link *)link)->inner;
    return inner->module->compare_calls ? inner->module->compare_calls(inner, call) : 0;
}

static void framed_close(lmcoll_link *base)
{
    struct framed_link *link = (struct framed_link *)base;
    link->inner->module->link_close(link->inner);
    free(link->overflow);
    free(link);
}

static const lmcoll_module framing = {.name = "framing",
                                      .flags = LMCOLL_MODULE_ENVELOPES,
                                      .link_close = framed_close,
                                      .send = framed_send,
                                      .peek = framed_peek,
                                      .release = framed_release,
                                      .cancel = framed_cancel,
                                      .broken = framed_broken,
                                      .compare_calls = framed_compare_calls};

lmngr_status bcol_frame_link(lmcoll_link *inner, lmcoll_link **framed)
{
    size_t frame_len = lmi_max(inner->module->short_len, BCOL_SHORTEST_FRAME), room = lmi_align_up(frame_len, 16);
    struct framed_link *link = calloc(1, sizeof *link + 2 * room);
    if (!link) {
        inner->module->link_close(inner);
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link; free some");
    }
    link->base.module = &framing;
    link->inner = inner;
    link->frame_len = frame_len;
    link->in_frame = link->out_frame + room;
    *framed = &link->base;
    return LMNGR_OK;
}
