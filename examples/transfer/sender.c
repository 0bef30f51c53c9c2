/* The sender takes each piece of the file from a block that io_uring has filled, or from a mapping of the file. Either
 * way, one lookup in the cache gives its key, and registers nothing. */
#include "transfer.h"
#include <err.h>
#include <liburing.h>
#include <lmngr/uring.h>
#include <sched.h>
#include <sys/mman.h>

/* On its way to one granted block. */
struct piece {
    struct grant grant;
    size_t start, len, read;
    lmngr_block *block; /* NULL if it is mapped */
    lmngr_reg *reg;
};

struct sender {
    struct peer *peer;
    struct keys keys;
    lmngr_rcache *cache;
    int file;
    size_t size, started, sent, sent_on[MOST_RAILS];
    struct piece pieces[BLOCKS]; /* by the granted block's index */
    /* The source: these two, */
    char *mapping;
    lmngr_reg *whole_mapping;
    /* or these. */
    struct io_uring ring;
    lmngr_nc *ring_nc;
};

/* ---- Sources ---- */

/* The cache cannot watch a file's pages, so we promise to leave them mapped until the put. The mapping is private
 * because Linux before 6.2 will not pin one that is shared and read-only. */
static void map_file(struct sender *sender)
{
    if ((sender->mapping = mmap(NULL, sender->size, PROT_READ, MAP_PRIVATE, sender->file, 0)) == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map the file");
    lmngr_get_params stable = {.struct_size = sizeof stable, .flags = LMNGR_GET_STABLE};
    check(lmngr_rcache_get_with(sender->cache, sender->mapping, sender->size, LMNGR_ACCESS_READ, &stable,
                                &sender->whole_mapping));
}

/* From here on, each block is a fixed buffer of the ring as well as RDMA memory on every rail. */
static void open_ring(struct sender *sender)
{
    if ((errno = -io_uring_queue_init(BLOCKS, &sender->ring, 0)) != 0)
        err(EXIT_FAILURE, "io_uring is not available (see lmngr-info)");
    check(lmngr_nc_from_ring(&sender->ring, 0, &sender->ring_nc));
    check(lmngr_append_nc(sender->peer->pool, sender->ring_nc));
}

static void close_source(struct sender *sender)
{
    if (sender->mapping) {
        lmngr_rcache_put(sender->whole_mapping);
        munmap(sender->mapping, sender->size);
        return;
    }
    check(lmngr_remove_nc(sender->peer->pool, sender->ring_nc));
    check(lmngr_nc_destroy(sender->ring_nc));
    io_uring_queue_exit(&sender->ring);
}

/* ---- A piece's steps ---- */

static void start_read(struct sender *sender, struct piece *piece)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&sender->ring);
    io_uring_prep_read_fixed(entry, sender->file, (char *)lmngr_block_addr(piece->block) + piece->read,
                             (unsigned)(piece->len - piece->read), piece->start + piece->read,
                             lmngr_uring_index(lmngr_block_handle(piece->block, sender->ring_nc)));
    io_uring_sqe_set_data(entry, piece);
    if (io_uring_submit(&sender->ring) < 0)
        errx(EXIT_FAILURE, "the ring failed");
}

static void start_write(struct sender *sender, struct piece *piece, const char *bytes)
{
    const struct grant *grant = &piece->grant;
    struct ibv_sge source = {.addr = (uintptr_t)bytes, .length = (uint32_t)piece->len};
    check(lmngr_rcache_get(sender->cache, bytes, piece->len, LMNGR_ACCESS_READ, &piece->reg));
    check(lmngr_reg_keys(piece->reg, sender->peer->ncs[grant->rail], bytes, &source.lkey, NULL));
    link_post_write(sender->peer->ends[grant->rail].qp, grant->block, source,
                    sender->keys.regions[grant->rail][grant->region].addr + grant->offset,
                    (uint32_t)sender->keys.regions[grant->rail][grant->region].key);
}

static bool poll_grants(struct sender *sender)
{
    struct grant grant;
    size_t left = sender->size - sender->started;
    if (left == 0 || !peer_hear(sender->peer, &grant, sizeof grant, MSG_DONTWAIT))
        return false;
    struct piece *piece = &sender->pieces[grant.block];
    *piece = (struct piece){.grant = grant, .start = sender->started, .len = left < BLOCK_BYTES ? left : BLOCK_BYTES};
    sender->started += piece->len;
    if (sender->mapping) {
        start_write(sender, piece, sender->mapping + piece->start);
    } else {
        check(lmngr_alloc(sender->peer->pool, &piece->block));
        start_read(sender, piece);
    }
    return true;
}

static bool poll_reads(struct sender *sender)
{
    struct io_uring_cqe *completion;
    if (sender->mapping || io_uring_peek_cqe(&sender->ring, &completion) != 0)
        return false;
    struct piece *piece = io_uring_cqe_get_data(completion);
    if (completion->res <= 0) {
        errno = completion->res < 0 ? -completion->res : ENODATA;
        err(EXIT_FAILURE, "cannot read at offset %zu", piece->start + piece->read);
    }
    piece->read += (size_t)completion->res;
    io_uring_cqe_seen(&sender->ring, completion);
    if (piece->read < piece->len)
        start_read(sender, piece);
    else
        start_write(sender, piece, lmngr_block_addr(piece->block));
    return true;
}

static bool poll_writes(struct sender *sender, size_t rail)
{
    struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};
    if (ibv_poll_cq(sender->peer->ends[rail].qp->send_cq, 1, &completion) == 0)
        return false;
    if (completion.status != IBV_WC_SUCCESS)
        errx(EXIT_FAILURE, "a write on %s failed: %s", lmngr_nc_name(sender->peer->ncs[rail]),
             ibv_wc_status_str(completion.status));
    const struct piece *piece = &sender->pieces[completion.wr_id];
    lmngr_rcache_put(piece->reg);
    if (piece->block)
        check(lmngr_free(piece->block));
    peer_tell(sender->peer, &(struct notice){piece->grant.block, piece->start, piece->len}, sizeof(struct notice));
    sender->sent += piece->len;
    sender->sent_on[rail] += piece->len;
    return true;
}

/* ---- The whole file ---- */

static void report(const struct sender *sender)
{
    lmngr_rcache_stats stats = {.struct_size = sizeof stats};
    check(lmngr_rcache_get_stats(sender->cache, &stats));
    for (size_t rail = 0; rail < sender->peer->rails; rail++)
        printf("%s: %zu bytes\n", lmngr_nc_name(sender->peer->ncs[rail]), sender->sent_on[rail]);
    printf("cache: %ju hits, %ju misses\n", (uintmax_t)stats.hits, (uintmax_t)stats.misses);
}

void send_file(struct peer *peer, int file, size_t size, bool mapped)
{
    struct sender sender = {.peer = peer, .file = file, .size = size};
    check(lmngr_rcache_create(NULL, &sender.cache));
    for (size_t rail = 0; rail < peer->rails; rail++)
        check(lmngr_rcache_append_nc(sender.cache, peer->ncs[rail]));
    if (mapped && size > 0)
        map_file(&sender);
    else
        open_ring(&sender);
    peer_hear(peer, &sender.keys, sizeof sender.keys, 0);

    while (sender.sent < size) {
        bool busy = poll_grants(&sender);
        busy |= poll_reads(&sender);
        for (size_t rail = 0; rail < peer->rails; rail++)
            busy |= poll_writes(&sender, rail);
        if (!busy)
            sched_yield();
    }
    peer_tell(peer, &(struct notice){0}, sizeof(struct notice));

    report(&sender);
    close_source(&sender);
    check(lmngr_rcache_destroy(sender.cache));
}
