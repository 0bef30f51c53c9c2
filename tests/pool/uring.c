#include "tests/pool/support.h"

#include <liburing.h>
#include <lmngr/uring.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static struct io_uring ring;

static void open_ring(void)
{
    int error = -io_uring_queue_init(2, &ring, 0);
    if (error != 0)
        cr_skip_test("io_uring is not available: %s", strerror(error));
}

TestSuite(uring, .init = open_ring);

static int transfer(bool writing, int fd, lmngr_block *block, int index)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    struct io_uring_cqe *completion;
    if (writing)
        io_uring_prep_write_fixed(entry, fd, lmngr_block_addr(block), 100, 0, index);
    else
        io_uring_prep_read_fixed(entry, fd, lmngr_block_addr(block), 100, 0, index);
    CHECK(io_uring_submit(&ring) == 1 && io_uring_wait_cqe(&ring, &completion) == 0);
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    return result;
}

Test(uring, blocks_cross_a_socket_as_fixed_buffers_until_slots_run_out)
{
    lmngr_nc *nc, *second;
    OK(lmngr_nc_from_ring(&ring, 2, &nc));
    FAILS(LMNGR_ERR_STATE, lmngr_nc_from_ring(&ring, 2, &second), "already has");
    FAILS(LMNGR_ERR_ARG, lmngr_nc_from_ring(&ring, 16385, &second), "16384");
    lmngr_pool *pool = MAKE_POOL(.block_size = 4 * KIB, .list_size = 1, .max_list_size = 3);
    OK(lmngr_append_nc(pool, nc));
    lmngr_block *from = take(pool), *to = take(pool), *extra;
    FAILS(LMNGR_ERR_REGISTER, lmngr_alloc(pool, &extra), "No space");
    int ends[2], from_index = lmngr_uring_index(lmngr_block_handle(from, nc));
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    memset(lmngr_block_addr(from), 5, 100);
    CHECK(transfer(true, ends[0], from, from_index) == 100);
    CHECK(transfer(false, ends[1], to, lmngr_uring_index(lmngr_block_handle(to, nc))) == 100);
    CHECK(memcmp(lmngr_block_addr(from), lmngr_block_addr(to), 100) == 0);

    OK(lmngr_remove_nc(pool, nc));
    OK(lmngr_free(to));
    CHECK(transfer(true, ends[0], from, from_index) == 100);
    OK(lmngr_free(from));
    from = take(pool);
    CHECK(transfer(true, ends[0], from, from_index) == -EFAULT && lmngr_uring_index(NULL) == -1);
    OK(lmngr_free(from));
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(nc));
    OK(lmngr_nc_from_ring(&ring, 0, &nc));
    OK(lmngr_nc_destroy(nc));
}

static void try_parents_ring(void *nc)
{
    lmngr_pool *pool = MAKE_POOL(.list_size = 1);
    OK(lmngr_append_nc(pool, nc));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "parent");
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(nc));
}

Test(uring, a_read_only_file_that_the_kernel_will_not_pin_comes_with_a_remedy_that_works)
{
    int fd = memfd_create("file", 0);
    CHECK(ftruncate(fd, 64 * KIB) == 0);
    void *file = mmap(NULL, 64 * KIB, PROT_READ, MAP_SHARED, fd, 0);
    lmngr_nc *context;
    lmngr_rcache *cache;
    lmngr_reg *reg;
    OK(lmngr_nc_from_ring(&ring, 0, &context));
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, context));
    FAILS(LMNGR_ERR_REGISTER, lmngr_rcache_get(cache, file, 64 * KIB, LMNGR_ACCESS_READ, &reg),
          "MAP_PRIVATE with PROT_WRITE");
    CHECK(mmap(file, 64 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd, 0) == file);
    OK(lmngr_rcache_get(cache, file, 64 * KIB, LMNGR_ACCESS_READ, &reg));
    lmngr_rcache_put(reg);
    OK(lmngr_rcache_destroy(cache));
    OK(lmngr_nc_destroy(context));
}

Test(uring, a_forked_child_leaves_the_parents_ring_alone)
{
    lmngr_nc *nc;
    OK(lmngr_nc_from_ring(&ring, 0, &nc));
    finish_child(start_child(try_parents_ring, nc));
    lmngr_pool *pool = MAKE_POOL(.list_size = 1);
    OK(lmngr_append_nc(pool, nc));
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(nc));
}
