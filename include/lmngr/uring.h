/* A network context that makes memory the fixed buffers of an io_uring, for disks and sockets.
 *
 * In a build without liburing, these calls give LMNGR_ERR_UNSUPPORTED. */
#ifndef LMNGR_URING_H
#define LMNGR_URING_H

#include <lmngr/lmngr.h>

#ifdef __cplusplus
extern "C" {
#endif

struct io_uring;

/** Takes over the buffer table of the caller's ring, which must have none yet and must outlive the context. `slots` is
 *  the most registrations at once, up to 16,384; 0 means 1,024. Needs Linux 5.13.
 *
 *  With IORING_SETUP_SINGLE_ISSUER, only the ring's thread may make the calls that register and deregister. */
LMNGR_API lmngr_status lmngr_nc_from_ring(struct io_uring *ring, unsigned slots, lmngr_nc **nc);

/** The buf_index, for io_uring_prep_read_fixed() and its like, of a handle from such a context. -1 for NULL. */
LMNGR_API int lmngr_uring_index(const void *handle);

#ifdef __cplusplus
}
#endif
#endif
