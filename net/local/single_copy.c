/* Copies between two processes' memory by system call. */
#include "net/local/local.h"

#include "lmngr/core/process.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(addr, len) ((void)(addr), (len))
#endif

enum {
    /* The kernel moves a little under 2 GiB a call. */
    LARGEST_CALL = 1 << 30,
    /* No pid ends and comes round again in this time. Reading the token with every call would cost a page walk more. */
    TRUSTED_NS = 2000000
};

void net_local_own_address(struct net_local_address *address)
{
    address->token_address = (uintptr_t)address->key.owner;
    address->pid = getpid();
}

/* Proves that the pid is the peer's by its random token, which comes in the same call as any data. */
static bool read_with_token(struct net_local_peer *peer, void *out, uint64_t address, size_t len)
{
    uint64_t token[2], now_ns = lmi_now_ns();
    const struct iovec local[] = {{token, sizeof token}, {out, len}};
    const struct iovec remote[] = {{(void *)peer->address.token_address, sizeof token}, {(void *)address, len}};
    errno = ESRCH;
    if (process_vm_readv((pid_t)peer->address.pid, local, 2, remote, 2, 0) != (ssize_t)(sizeof token + len) ||
        memcmp(token, peer->address.key.owner, sizeof token) != 0)
        return false;
    atomic_store_explicit(&peer->proved_ns, now_ns, memory_order_relaxed);
    return true;
}

static bool is_trusted(const struct net_local_peer *peer)
{
    return lmi_now_ns() - atomic_load_explicit(&peer->proved_ns, memory_order_relaxed) < TRUSTED_NS;
}

static bool read_piece(struct net_local_peer *peer, void *out, uint64_t address, size_t len)
{
    if (!is_trusted(peer))
        return read_with_token(peer, out, address, len);
    const struct iovec local = {out, len}, remote = {(void *)address, len};
    /* This thread may have been held up before the call. */
    return (len == 0 || process_vm_readv((pid_t)peer->address.pid, &local, 1, &remote, 1, 0) == (ssize_t)len) &&
           (is_trusted(peer) || read_with_token(peer, out, address, 0));
}

bool net_local_read(struct net_local_peer *peer, void *out, uint64_t address, size_t len)
{
    if (atomic_load_explicit(&peer->unreadable, memory_order_relaxed))
        return false;
    size_t done = 0;
    do {
        size_t piece = lmi_min(len - done, LARGEST_CALL);
        if (!read_piece(peer, (char *)out + done, address + done, piece)) {
            /* If the token alone can be read, the fault is this buffer's. */
            if (len == 0 || !read_with_token(peer, out, address, 0))
                atomic_store_explicit(&peer->unreadable, true, memory_order_relaxed);
            return false;
        }
        done += piece;
    } while (done < len);
    return true;
}

static bool is_proved(struct net_local_peer *peer)
{
    char nothing;
    return net_local_read(peer, &nothing, 0, 0);
}

bool net_local_write(struct net_local_peer *peer, const struct iovec *target, const void *in, size_t len)
{
    const struct iovec source = {(void *)in, len};
    return is_proved(peer) && process_vm_writev((pid_t)peer->address.pid, &source, 1, target, 1, 0) == (ssize_t)len;
}

bool net_local_is_stopped(struct net_local_peer *peer, int thread)
{
    char path[64], status[128];
    snprintf(path, sizeof path, "/proc/%" PRId64 "/task/%d/stat", peer->address.pid, thread);
    /* The state follows the thread's name, which is in parentheses. */
    const char *name_end = is_proved(peer) && lmi_read_text(path, status, sizeof status) ? strrchr(status, ')') : NULL;
    return name_end && name_end[1] == ' ' && (name_end[2] == 'T' || name_end[2] == 't');
}

void net_local_note_written(void *data, size_t len)
{
    (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, len);
}
