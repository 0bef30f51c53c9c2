/* Copying by system call. */
#include "bcol/shm/single_copy.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(addr, len) ((void)(addr), (len))
#endif

/* The kernel moves a little under 2 GiB a call. */
enum { LARGEST_CALL = 1 << 30 };

/* The peer's random token comes in the same call as the data, so both are from one process. */
static bool read_with_token(const struct shm_peer *peer, void *out, uint64_t address, size_t len)
{
    uint64_t token[2];
    const struct iovec local[] = {{token, sizeof token}, {out, len}};
    const struct iovec remote[] = {{(void *)peer->address.token_address, sizeof token}, {(void *)address, len}};
    errno = ESRCH;
    return process_vm_readv((pid_t)peer->address.pid, local, 2, remote, 2, 0) == (ssize_t)(sizeof token + len) &&
           memcmp(token, peer->address.beacon.owner, sizeof token) == 0;
}

bool bcol_shm_read_peer(struct shm_peer *peer, void *out, uint64_t address, size_t len)
{
    if (atomic_load_explicit(&peer->unreadable, memory_order_relaxed))
        return false;
    size_t done = 0;
    do {
        size_t piece = lmi_min(len - done, LARGEST_CALL);
        if (!read_with_token(peer, (char *)out + done, address + done, piece)) {
            /* If the token alone can be read, the fault is this buffer's. */
            if (len == 0 || !read_with_token(peer, out, address, 0))
                atomic_store_explicit(&peer->unreadable, true, memory_order_relaxed);
            return false;
        }
        done += piece;
    } while (done < len);
    return true;
}

bool bcol_shm_write_peer(struct shm_peer *peer, uint64_t address, const void *in, size_t len)
{
    char nothing;
    if (!bcol_shm_read_peer(peer, &nothing, address, 0))
        return false;
    for (size_t done = 0; done < len; done += LARGEST_CALL) {
        size_t piece = lmi_min(len - done, LARGEST_CALL);
        const struct iovec local = {(char *)in + done, piece}, remote = {(void *)(address + done), piece};
        if (process_vm_writev((pid_t)peer->address.pid, &local, 1, &remote, 1, 0) != (ssize_t)piece)
            return false;
    }
    return true;
}

void bcol_shm_note_written(void *data, size_t len)
{
    (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, len);
}
