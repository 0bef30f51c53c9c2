/* A child process fills one of its parent's blocks, through the shared-memory context. */
#include "check.h"
#include <lmngr/shm.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void)
{
    lmngr_pool *pool;
    lmngr_nc *shm;
    lmngr_block *block;
    check(lmngr_create(NULL, &pool));
    check(lmngr_tune(pool, 4096, 8, 4096));
    check(lmngr_nc_create_shm(&shm));
    check(lmngr_append_nc(pool, shm));
    check(lmngr_alloc(pool, &block));

    /* Any process of this user on this node can use the key and the offset. */
    lmngr_shm_key key;
    size_t offset;
    check(lmngr_shm_find(lmngr_block_addr(block), lmngr_block_size(block), &key, &offset));
    if (fork() == 0) {
        void *region;
        check(lmngr_shm_attach(&key, &region));
        snprintf((char *)region + offset, 4096, "hello from another process");
        check(lmngr_shm_detach(&key, region));
        _exit(EXIT_SUCCESS);
    }
    int outcome = EXIT_FAILURE;
    wait(&outcome);
    puts(lmngr_block_addr(block));

    check(lmngr_free(block));
    check(lmngr_destroy(pool));
    check(lmngr_nc_destroy(shm));
    return outcome == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
