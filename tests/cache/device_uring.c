/* Reads a fixed buffer by writing it to a pipe. */
#include "tests/cache/rig.h"
#include <liburing.h>
#include <lmngr/uring.h>
#include <unistd.h>

const bool device_pins_read_only = false, device_hides_pages_from_children = false;

static struct io_uring ring;
static int ends[2];

lmngr_nc *device_open(void)
{
    lmngr_nc *nc = NULL;
    CHECK(io_uring_queue_init(4, &ring, 0) == 0 && pipe(ends) == 0);
    OK(lmngr_nc_from_ring(&ring, 0, &nc));
    return nc;
}

void device_close(lmngr_nc *nc)
{
    OK(lmngr_nc_destroy(nc));
    io_uring_queue_exit(&ring);
    close(ends[0]);
    close(ends[1]);
}

uint64_t device_read(void *handle, const void *addr)
{
    uint64_t word = 0;
    struct io_uring_cqe *done;
    io_uring_prep_write_fixed(io_uring_get_sqe(&ring), ends[1], addr, sizeof word, 0, lmngr_uring_index(handle));
    CHECK(io_uring_submit(&ring) == 1);
    while (io_uring_wait_cqe(&ring, &done) != 0)
        continue;
    CHECK(done->res == sizeof word);
    io_uring_cqe_seen(&ring, done);
    CHECK(read(ends[0], &word, sizeof word) == sizeof word);
    return word;
}
