/* Writes where the argument says, for a memory checker to catch. */
#include "examples/pool/check.h"
#include <string.h>

enum { BLOCK_BYTES = 1000, STRIDE = 1024 };

int main(int argc, char **argv)
{
    const char *misuse = argc > 1 ? argv[1] : "";
    lmngr_pool *pool;
    lmngr_block *block;
    check(lmngr_create(NULL, &pool));
    check(lmngr_tune(pool, BLOCK_BYTES, 4, STRIDE));
    for (int round = 0; round < 2; round++) {
        check(lmngr_alloc(pool, &block));
        volatile char *bytes = memset(lmngr_block_addr(block), 1, BLOCK_BYTES);
        if (strcmp(misuse, "padding") == 0)
            bytes[BLOCK_BYTES + 8] = 1;
        if (strcmp(misuse, "never-lent") == 0)
            bytes[STRIDE] = 1;
        check(lmngr_free(block));
        if (strcmp(misuse, "freed") == 0)
            bytes[0] = 1;
    }
    check(lmngr_destroy(pool));
    puts("finished");
    return 0;
}
