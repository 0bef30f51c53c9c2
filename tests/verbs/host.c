/* A host's network for the forked ranks: shared memory, as slow as a test wants it. */
#include "tests/verbs/job.h"
#include <sys/mman.h>

enum { TAGS = 4, LONGEST = 1 << 20 };

struct channel {
    _Atomic uint64_t due; /* 0 while it is empty */
    size_t len;
    char data[LONGEST];
};

struct request {
    struct channel *channel;
    char *data;
    size_t len;
    bool sends;
};

static struct channel (*channels)[MAX_RANKS][TAGS];
unsigned host_delay_ms;
size_t host_bytes_sent;

void host_reset(void)
{
    if (channels)
        munmap(channels, MAX_RANKS * sizeof *channels);
    channels = mmap(NULL, MAX_RANKS * sizeof *channels, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(channels != MAP_FAILED);
}

static lmngr_status host_test(void *arg, void *opaque)
{
    (void)arg;
    struct request *it = opaque;
    uint64_t due = it->channel->due;
    if (it->sends ? due != 0 : due == 0 || due > lmi_now_ns())
        return LMNGR_PENDING;
    if (it->sends) {
        memcpy(it->channel->data, it->data, it->channel->len = it->len);
        host_bytes_sent += it->len;
    } else {
        CHECK(it->channel->len == it->len);
        memcpy(it->data, it->channel->data, it->len);
    }
    it->channel->due = it->sends ? lmi_now_ns() + host_delay_ms * VERBS_MS * (1 + it->len / 16384) : 0;
    free(it);
    return LMNGR_OK;
}

static lmngr_status begin(struct request request, void **opaque)
{
    CHECK(request.len > 0 && request.len <= LONGEST && (*opaque = malloc(sizeof request)));
    return host_test(NULL, memcpy(*opaque, &request, sizeof request));
}

static lmngr_status host_send(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags,
                              void **request)
{
    (void)arg;
    (void)flags;
    CHECK(tag < TAGS);
    return begin((struct request){&channels[rank][peer][tag], (char *)data, len, true}, request);
}

static lmngr_status host_receive(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    (void)arg;
    CHECK(tag < TAGS);
    return begin((struct request){&channels[peer][rank][tag], data, len, false}, request);
}

static void host_cancel(void *arg, void *request)
{
    (void)arg;
    free(request);
}

const lmcoll_p2p host_network = {sizeof host_network, NULL, host_send, host_receive, host_test, host_cancel, 0};
