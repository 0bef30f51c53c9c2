/* How a sender writes staging, whose lines another core read last.
 *
 * Some processors' string copies overwrite whole lines without fetching them, and on others it is better to ask for
 * them well ahead. Between cores that share no cache, either can cost several times a trip through memory. The topology
 * does not tell which holds, least of all in a virtual machine whose cores move, so a sender times a write now and
 * then. It bypasses the caches only while that is three times as fast, since its readers then have further to go. */
#include "bcol/shm/staging.h"

enum { TIMED_EVERY = 16, OTHERS_EVERY = 512, COST_BYTES = 64 * 1024, STREAMING_HANDICAP = 3 };

static void write_in_way(enum shm_way way, char *out, const char *in, size_t len)
{
    if (way == SHM_STREAMED)
        bcol_copy_streaming(out, in, len);
    else if (way == SHM_PREFETCHED)
        bcol_copy_to_shared(out, in, len);
    else
        bcol_copy_short(out, in, len);
}

static void time_write(struct shm_writing *writing, enum shm_way way, char *out, const char *in, size_t len)
{
    atomic_int fence = 0;
    uint64_t start_ns = lmi_now_ns();
    write_in_way(way, out, in, len);
    /* Like any locked instruction, this waits for the stores. */
    atomic_exchange(&fence, 1);
    uint64_t cost = (lmi_now_ns() - start_ns) * COST_BYTES / len * (way == SHM_STREAMED ? STREAMING_HANDICAP : 1);
    /* Noise only ever adds time, so a cost may fall at once but rise only by a half. */
    uint64_t last = writing->costs[way];
    writing->costs[way] = (uint32_t)lmi_min(lmi_min(cost, last ? last + last / 2 : cost), UINT32_MAX / 2);
    for (enum shm_way other = 0; other < SHM_WAYS; other++)
        if (writing->costs[other] > 0 && writing->costs[other] < writing->costs[writing->way])
            writing->way = other;
}

static enum shm_way best_way(const struct shm_writing *writing, bool may_stream)
{
    if (may_stream || writing->way != SHM_STREAMED)
        return writing->way;
    return writing->costs[SHM_PREFETCHED] < writing->costs[SHM_PLAIN] ? SHM_PREFETCHED : SHM_PLAIN;
}

void bcol_shm_write_staging(struct shm_writing *writing, bool may_stream, char *out, const char *in, size_t len)
{
    if (len < SHM_SHORTEST_TIMED) {
        bcol_copy_short(out, in, len);
    } else if (++writing->writes % TIMED_EVERY != 0) {
        write_in_way(best_way(writing, may_stream), out, in, len);
    } else {
        /* Now and then each way has a turn. */
        uint32_t turn = writing->writes % OTHERS_EVERY / TIMED_EVERY - 1;
        time_write(writing, turn < (may_stream ? SHM_WAYS : SHM_STREAMED) ? turn : best_way(writing, may_stream), out,
                   in, len);
    }
}

bool bcol_shm_prefetches_next(const struct shm_writing *writing)
{
    return writing->way == SHM_PREFETCHED && (writing->writes + 1) % TIMED_EVERY != 0;
}
