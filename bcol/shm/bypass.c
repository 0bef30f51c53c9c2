/* Whether to write staging with stores that bypass the caches.
 *
 * Between cores that share no cache, a line that must first be taken from its last reader, and then be fetched from
 * its writer, can cost several times a trip through memory. Between cores that share one it costs less. The topology
 * does not tell which holds, least of all in a virtual machine whose cores move, so a sender times a write now and
 * then. It bypasses the caches only while that is three times as fast, since its readers then have further to go. */
#include "bcol/shm/staging.h"

enum { TIMED_EVERY = 16, OTHER_WAY_EVERY = 256, FIRST_OTHER_WAY = TIMED_EVERY, COST_BYTES = 64 * 1024 };

static bool adapts(const struct shm_port *port)
{
    return BCOL_HAS_STREAMING && port->endpoint->copying == BCOL_COPY_AUTO;
}

bool bcol_shm_writes_plainly_next(const struct shm_port *port, const struct shm_bypass *bypass)
{
    return !adapts(port) || (!bypass->is_on && (bypass->writes + 1) % TIMED_EVERY != 0);
}

static void write_either_way(char *out, const char *in, size_t len, bool bypasses)
{
    if (bypasses)
        bcol_copy_streaming(out, in, len);
    else if (len > BCOL_SHORT_BYTES)
        bcol_copy_to_shared(out, in, len);
    else
        bcol_copy_short(out, in, len);
}

static void time_write(struct shm_bypass *bypass, char *out, const char *in, size_t len, bool bypasses)
{
    uint64_t start_ns = lmi_now_ns();
    write_either_way(out, in, len, bypasses);
    /* Like any locked instruction, this waits for the stores. */
    atomic_exchange(&(atomic_int){0}, 1);
    uint64_t cost = (lmi_now_ns() - start_ns) * COST_BYTES / len, last = bypass->costs[bypasses];
    /* Noise only ever adds time, so a cost may fall at once but no more than double. */
    bypass->costs[bypasses] = (uint32_t)lmi_min(lmi_min(cost, last ? 2 * last : cost), UINT32_MAX / 4);
    uint32_t through = bypass->costs[false], past = bypass->costs[true];
    bypass->is_on = past > 0 && through > 3 * past;
}

void bcol_shm_write_staging(const struct shm_port *port, struct shm_bypass *bypass, char *out, const char *in,
                            size_t len)
{
    if (len < SHM_SHORTEST_BYPASS || !adapts(port))
        write_either_way(out, in, len, false);
    else if (++bypass->writes % TIMED_EVERY != 0)
        write_either_way(out, in, len, bypass->is_on);
    else
        time_write(bypass, out, in, len, bypass->is_on != (bypass->writes % OTHER_WAY_EVERY == FIRST_OTHER_WAY));
}
