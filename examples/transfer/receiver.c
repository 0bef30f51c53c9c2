/* The receiver grants blocks, on each rail in turn, and writes those that were filled to its file. */
#include "transfer.h"
#include <err.h>
#include <unistd.h>

static void publish_keys(const struct peer *peer)
{
    struct keys keys = {0};
    for (size_t rail = 0; rail < peer->rails; rail++) {
        lmngr_pool_region regions[BLOCKS] = {{.struct_size = sizeof regions[0]}};
        size_t count;
        check(lmngr_list_regions(peer->pool, peer->ncs[rail], regions, BLOCKS, &count));
        for (size_t i = 0; i < count; i++) {
            keys.regions[rail][regions[i].index].addr = regions[i].remote_addr;
            keys.regions[rail][regions[i].index].key = regions[i].key;
        }
    }
    peer_tell(peer, &keys, sizeof keys);
}

static void grant_block(const struct peer *peer, const lmngr_block *block, size_t turn)
{
    struct grant grant = {.block = lmngr_block_index(block), .rail = turn % peer->rails};
    check(lmngr_block_region(block, peer->ncs[grant.rail], &grant.region, &grant.offset));
    peer_tell(peer, &grant, sizeof grant);
}

static void store(int file, const char *bytes, struct notice notice)
{
    for (size_t done = 0; done < notice.len;) {
        ssize_t written = pwrite(file, bytes + done, notice.len - done, (off_t)(notice.start + done));
        if (written <= 0)
            err(EXIT_FAILURE, "cannot write at offset %zu", notice.start + done);
        done += (size_t)written;
    }
}

void receive_file(struct peer *peer, int file)
{
    lmngr_block *blocks[BLOCKS];
    size_t turn = 0;
    publish_keys(peer);
    check(lmngr_alloc_bulk(peer->pool, blocks, BLOCKS));
    for (; turn < BLOCKS; turn++)
        grant_block(peer, blocks[turn], turn);
    for (struct notice notice; peer_hear(peer, &notice, sizeof notice, 0) && notice.len > 0; turn++) {
        lmngr_block *block = lmngr_block_by_index(peer->pool, notice.block);
        if (!block || notice.len > BLOCK_BYTES)
            errx(EXIT_FAILURE, "the sender named a block that it was not granted");
        store(file, lmngr_block_addr(block), notice);
        grant_block(peer, block, turn);
    }
    check(lmngr_free_bulk(blocks, BLOCKS));
}
