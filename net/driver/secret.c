#include "net/driver/secret.h"

#include <sys/random.h>

lmngr_status net_random(void *bytes, size_t len)
{
    return getrandom(bytes, len, 0) == (ssize_t)len
               ? LMNGR_OK
               : LMI_FAIL(LMNGR_ERR_SYSTEM, "getrandom failed: %m; a secret needs it, so allow that system call");
}

static uint64_t rotate(uint64_t word, unsigned bits)
{
    return word << bits | word >> (64 - bits);
}

static void mix(uint64_t state[4], int rounds)
{
    static const unsigned shifts[2][2] = {{13, 16}, {17, 21}};
    for (int half = 0; half < 2 * rounds; half++) {
        uint64_t *near = &state[half % 2 ? 2 : 0], *far = &state[half % 2 ? 0 : 2];
        *near += state[1];
        *far += state[3];
        state[1] = rotate(state[1], shifts[half % 2][0]) ^ *near;
        state[3] = rotate(state[3], shifts[half % 2][1]) ^ *far;
        *near = rotate(*near, 32);
    }
}

uint64_t net_proof(const struct net_secret *secret, const uint64_t *words, size_t count)
{
    uint64_t state[4] = {secret->words[0] ^ 0x736f6d6570736575U, secret->words[1] ^ 0x646f72616e646f6dU,
                         secret->words[0] ^ 0x6c7967656e657261U, secret->words[1] ^ 0x7465646279746573U};
    for (size_t i = 0; i <= count; i++) {
        uint64_t word = i < count ? words[i] : (uint64_t)(count * sizeof *words) << 56;
        state[3] ^= word;
        mix(state, 2);
        state[0] ^= word;
    }
    state[2] ^= 0xff;
    mix(state, 4);
    return state[0] ^ state[1] ^ state[2] ^ state[3];
}
