/* Sends a file to a second process with no staging copy. The sender reads it into a pool's blocks, which are io_uring's
 * fixed buffers, and puts each block straight into the receiver's region while it reads the next.
 *
 *     example-transfer FILE NEW-FILE */
#include "../pool/check.h"
#include <err.h>
#include <fcntl.h>
#include <liburing.h>
#include <lmngr/transfer.h>
#include <lmngr/uring.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK_BYTES = 256 << 10, BLOCKS = 8, TIMEOUT_MS = 60000 };

/* Any channel will do for the address and the descriptor. */
static void send_bytes(int channel, const void *bytes, size_t len)
{
    if (write(channel, bytes, len) != (ssize_t)len)
        err(EXIT_FAILURE, "cannot tell the sender");
}

static size_t receive_bytes(int channel, void *bytes, size_t room)
{
    ssize_t len = read(channel, bytes, room);
    if (len <= 0)
        errx(EXIT_FAILURE, "the receiver has gone");
    return (size_t)len;
}

/* It makes no call while the blocks arrive. */
static void receive_file(int channel, int output, size_t size)
{
    lmngr_agent *agent;
    lmngr_local *region;
    size_t len;
    check(lmngr_agent_create(NULL, &agent));
    check(lmngr_agent_alloc(agent, size > 0 ? size : 1, LMNGR_WRITABLE, &region));
    const void *address = lmngr_agent_address(agent, &len);
    send_bytes(channel, address, len);
    const void *descriptor = lmngr_local_descriptor(region, &len);
    send_bytes(channel, descriptor, len);

    lmngr_notification done = {.struct_size = sizeof done};
    lmngr_status status;
    while ((status = lmngr_agent_notification(agent, 100, &done)) == LMNGR_PENDING)
        if (recv(channel, &(char){0}, 1, MSG_DONTWAIT) == 0)
            errx(EXIT_FAILURE, "the sender has gone");
    check(status);
    check(lmngr_local_revoke(region));
    for (size_t at = 0; at < size;) {
        ssize_t written = write(output, (char *)lmngr_local_addr(region) + at, size - at);
        if (written < 0)
            err(EXIT_FAILURE, "cannot write the new file");
        at += (size_t)written;
    }
    free(done.payload);
    lmngr_peer_release(done.peer);
    check(lmngr_local_close(region));
    check(lmngr_agent_close(agent));
}

static size_t read_block(struct io_uring *ring, lmngr_nc *nc, lmngr_block *block, int input, size_t offset)
{
    struct io_uring_cqe *done;
    io_uring_prep_read_fixed(io_uring_get_sqe(ring), input, lmngr_block_addr(block), BLOCK_BYTES, offset,
                             lmngr_uring_index(lmngr_block_handle(block, nc)));
    if (io_uring_submit(ring) != 1 || io_uring_wait_cqe(ring, &done) != 0 || done->res <= 0)
        errx(EXIT_FAILURE, "cannot read the file at offset %zu", offset);
    size_t len = (size_t)done->res;
    io_uring_cqe_seen(ring, done);
    return len;
}

static void finish(lmngr_transfer **transfer)
{
    if (*transfer)
        check(lmngr_transfer_wait(*transfer, LMNGR_WAIT_FOREVER));
    lmngr_transfer_free(*transfer);
    *transfer = NULL;
}

static void put_blocks(lmngr_agent *agent, lmngr_remote *remote, int input, size_t size)
{
    struct io_uring ring;
    lmngr_nc *nc;
    lmngr_pool *pool;
    lmngr_local *region;
    lmngr_block *blocks[BLOCKS];
    lmngr_transfer *transfers[BLOCKS] = {0};
    if (io_uring_queue_init(1, &ring, 0) != 0)
        errx(EXIT_FAILURE, "io_uring is not available");
    check(lmngr_nc_from_ring(&ring, 0, &nc));
    check(lmngr_create(&(lmngr_params){sizeof(lmngr_params), .block_size = BLOCK_BYTES, .list_size = BLOCKS}, &pool));
    check(lmngr_append_nc(pool, nc));
    check(lmngr_agent_register_pool(agent, pool, 0, &region));
    check(lmngr_alloc_bulk(pool, blocks, BLOCKS));

    for (uint64_t offset = 0, turn = 0; offset < size; turn = (turn + 1) % BLOCKS) {
        finish(&transfers[turn]);
        uint64_t place = (uint64_t)((char *)lmngr_block_addr(blocks[turn]) - (char *)lmngr_local_addr(region));
        lmngr_batch batch = {sizeof batch,
                             region,
                             &place,
                             remote,
                             &offset,
                             .count = 1,
                             .length = read_block(&ring, nc, blocks[turn], input, offset)};
        check(lmngr_put(&batch, &transfers[turn]));
        offset += batch.length;
    }
    for (size_t turn = 0; turn < BLOCKS; turn++)
        finish(&transfers[turn]);

    check(lmngr_free_bulk(blocks, BLOCKS));
    check(lmngr_local_close(region));
    check(lmngr_destroy(pool));
    check(lmngr_nc_destroy(nc));
    io_uring_queue_exit(&ring);
}

static void send_file(int channel, int input, size_t size)
{
    char bytes[4096];
    lmngr_agent *agent;
    lmngr_peer *peer;
    lmngr_remote *remote;
    lmngr_transfer *done;
    lmngr_remote_info info = {.struct_size = sizeof info};
    check(lmngr_agent_create(NULL, &agent));
    check(lmngr_agent_connect(agent, bytes, receive_bytes(channel, bytes, sizeof bytes), TIMEOUT_MS, &peer));
    check(
        lmngr_peer_open(peer, bytes, receive_bytes(channel, bytes, sizeof bytes), LMNGR_WAY_AUTO, TIMEOUT_MS, &remote));
    put_blocks(agent, remote, input, size);
    check(lmngr_remote_query(remote, &info));
    check(lmngr_notify(peer, "done", 4, &done));
    finish(&done);
    printf("%zu bytes by %s\n", size, info.way_name);
    lmngr_remote_close(remote);
    lmngr_peer_release(peer);
    check(lmngr_agent_close(agent));
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: example-transfer FILE NEW-FILE");
    struct stat file;
    int input = open(argv[1], O_RDONLY), channel[2], outcome = -1;
    if (input < 0 || fstat(input, &file) != 0)
        err(EXIT_FAILURE, "%s", argv[1]);
    if (!S_ISREG(file.st_mode))
        errx(EXIT_FAILURE, "%s is not a regular file", argv[1]);
    int output = open(argv[2], O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (output < 0)
        err(EXIT_FAILURE, "%s", argv[2]);

    /* Before either has an agent, which stays with the process that made it. */
    pid_t receiver = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) == 0 ? fork() : -1;
    if (receiver < 0)
        err(EXIT_FAILURE, "cannot start the receiver");
    close(channel[receiver == 0 ? 0 : 1]);
    if (receiver == 0) {
        receive_file(channel[1], output, (size_t)file.st_size);
        return close(output) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    send_file(channel[0], input, (size_t)file.st_size);
    waitpid(receiver, &outcome, 0);
    return outcome == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
