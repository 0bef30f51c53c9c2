/* Copies a file through io_uring, with a pool's blocks as the ring's fixed buffers. */
#include "check.h"
#include <err.h>
#include <fcntl.h>
#include <liburing.h>
#include <lmngr/uring.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BLOCK_BYTES = 64 * 1024, BLOCKS = 8 };

static struct io_uring ring;
static lmngr_nc *nc;
static int input, output;

/* A block's part of the file, which is first read and then written. Either may take several operations. */
struct part {
    lmngr_block *block;
    size_t start, len, done;
    bool writing;
};

static void submit(struct part *part)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    char *bytes = (char *)lmngr_block_addr(part->block) + part->done;
    unsigned len = (unsigned)(part->len - part->done);
    int index = lmngr_uring_index(lmngr_block_handle(part->block, nc));
    if (part->writing)
        io_uring_prep_write_fixed(entry, output, bytes, len, part->start + part->done, index);
    else
        io_uring_prep_read_fixed(entry, input, bytes, len, part->start + part->done, index);
    io_uring_sqe_set_data(entry, part);
}

/* Handles one completion, and returns the number of bytes that it finished. */
static size_t advance(void)
{
    struct io_uring_cqe *completion;
    if (io_uring_submit(&ring) < 0 || io_uring_wait_cqe(&ring, &completion) < 0)
        errx(EXIT_FAILURE, "the ring failed");
    struct part *part = io_uring_cqe_get_data(completion);
    if (completion->res <= 0) {
        errno = completion->res < 0 ? -completion->res : ENODATA;
        err(EXIT_FAILURE, "cannot %s at offset %zu", part->writing ? "write" : "read", part->start + part->done);
    }
    part->done += (size_t)completion->res;
    io_uring_cqe_seen(&ring, completion);
    if (part->done == part->len && part->writing) {
        check(lmngr_free(part->block));
        part->block = NULL;
        return part->len;
    }
    if (part->done == part->len) {
        part->writing = true;
        part->done = 0;
    }
    submit(part);
    return 0;
}

static void copy(lmngr_pool *pool, size_t size)
{
    struct part parts[BLOCKS] = {0};
    for (size_t next = 0, copied = 0; copied < size; copied += advance()) {
        for (struct part *part = parts; part < parts + BLOCKS && next < size; part++) {
            if (part->block)
                continue;
            *part = (struct part){.start = next, .len = size - next < BLOCK_BYTES ? size - next : BLOCK_BYTES};
            check(lmngr_alloc(pool, &part->block));
            next += part->len;
            submit(part);
        }
    }
}

/* Returns the input's size. */
static size_t open_files(const char *from, const char *to)
{
    struct stat file;
    if ((input = open(from, O_RDONLY)) < 0 || fstat(input, &file) != 0)
        err(EXIT_FAILURE, "%s", from);
    if (!S_ISREG(file.st_mode))
        errx(EXIT_FAILURE, "%s is not a regular file", from);
    if ((output = open(to, O_WRONLY | O_CREAT | O_EXCL, 0666)) < 0)
        err(EXIT_FAILURE, "%s", to);
    return (size_t)file.st_size;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: example-file-copy FILE NEW-FILE");
    if ((errno = -io_uring_queue_init(BLOCKS, &ring, 0)) != 0)
        err(EXIT_FAILURE, "io_uring is not available (see lmngr-info)");
    lmngr_pool *pool;
    check(lmngr_nc_from_ring(&ring, 0, &nc));
    check(lmngr_create(NULL, &pool));
    check(lmngr_tune(pool, BLOCK_BYTES, BLOCKS, 4096));
    check(lmngr_append_nc(pool, nc));
    check(lmngr_init(pool));

    copy(pool, open_files(argv[1], argv[2]));

    check(lmngr_destroy(pool));
    check(lmngr_nc_destroy(nc));
    io_uring_queue_exit(&ring);
    if (close(output) != 0)
        err(EXIT_FAILURE, "%s", argv[2]);
    return EXIT_SUCCESS;
}
