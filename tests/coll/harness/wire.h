/* A host's network, as an MPI library would give it: tagged messages through shared queues. Short messages are
 * buffered at the receiver without bound; long and synchronous ones wait for their receive. */
#ifndef HARNESS_WIRE_H
#define HARNESS_WIRE_H

#include "require.h"

enum { MOST_RANKS = 256 };

struct fabric;
struct wire;

/* Made before the ranks start, and shared by them. */
struct fabric *fabric_create(int size);
void fabric_destroy(struct fabric *fabric);

/* With a `delay_seed`, requests finish late at seeded points. */
struct wire *wire_open(struct fabric *fabric, int rank, bool synchronous, uint64_t delay_seed);
void wire_close(struct wire *wire);
lmcoll_p2p wire_p2p(struct wire *wire);
void wire_progress(void *wire);

/* Some ranks, in an order. Circles in use at once on one rank need different channels. */
struct circle {
    struct wire *wire;
    int size, channel;
    int ranks[MOST_RANKS];
    void *requests[2 * MOST_RANKS];
    unsigned polls;
};

lmcoll_bootstrap circle_bootstrap(struct circle *circle);
void circle_allgather(struct circle *circle, const void *send, void *recv, size_t len);

/* Set while this thread is inside the wire, so that injected faults can spare it. */
extern _Thread_local bool inside_wire;

#endif
