/* Secrets, and proofs of knowing one that do not show it. */
#ifndef NET_SECRET_H
#define NET_SECRET_H

#include "lmngr/core/error.h"

struct net_secret {
    uint64_t words[2];
};

/* Fills up to 256 bytes from the kernel's generator. */
lmngr_status net_random(void *bytes, size_t len);

/* SipHash-2-4 of the words, keyed by the secret. Nobody can compute it without the secret, or learn that from it. */
uint64_t net_proof(const struct net_secret *secret, const uint64_t *words, size_t count);

#endif
