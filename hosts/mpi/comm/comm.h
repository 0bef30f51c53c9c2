/* What lmngr knows of a communicator.
 *
 * A communicator has a number, which the front end finds when it is made, without the team. From that number and the
 * members, each rank derives its part of the team at its own first collective, and waits for nobody. */
#ifndef HOSTS_MPI_COMM_COMM_H
#define HOSTS_MPI_COMM_COMM_H

#include "hosts/mpi/comm/team.h"
#include "hosts/mpi/comm/topology.h"
#include "hosts/mpi/front.h"

/* Records are reused and never freed, so any pointer in the cache can be followed, and its handle says whether it is
 * still the right one. MPI lets one thread at a time call collectives on a communicator; that thread owns the rest. */
struct dropin_comm {
    _Alignas(LMI_CACHE_LINE) MPI_Comm _Atomic handle; /* 0 until the first call, and while the record is idle */
    struct dropin_comm *next, *next_idle;
    /* From here on, an idle record is zeroed. */
    lmcoll_team *native; /* the team's, from the first call that lmngr runs */
    int rank, size;
    uint32_t direct, posts_direct; /* a bit for each collective that needs no decision, blocking and not */
    enum dropin_reason reason;     /* why every call goes to the host, if it does */
    struct dropin_team *team;
    struct dropin_topology *topology;
    struct dropin_members *members; /* once it has been surveyed */
    uint64_t number;                /* the same on all ranks; 0 if the front end did not see the communicator made */
    uint64_t children;              /* how many numbers have been made from that */
};

enum { DROPIN_COMM_CACHE_BITS = 12 };
extern __attribute__((visibility("hidden"))) struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

/* The record of a communicator, or NULL if it takes dropin_comm_find() to tell. */
static inline struct dropin_comm *dropin_comm_cached(MPI_Comm handle)
{
    /* Both acquires pair with dropin_comm_remember(). */
    struct dropin_comm *comm = atomic_load_explicit(
        &dropin_comm_cache[dropin_handle_hash((uintptr_t)handle, DROPIN_COMM_CACHE_BITS)], memory_order_acquire);
    if (LMI_LIKELY(comm && atomic_load_explicit(&comm->handle, memory_order_acquire) == handle && handle))
        return comm;
    return NULL;
}

/* Gives a record its handle, and puts it in the cache. Returns the record. */
struct dropin_comm *dropin_comm_remember(MPI_Comm handle, struct dropin_comm *comm);

/* Attaches a record to a communicator that has none. Gives an MPI error class. */
int dropin_comm_attach(MPI_Comm handle, struct dropin_comm **record);

/* Gives the record of the call's communicator, without involving other ranks. Or else gives DROPIN_FORWARD, or an MPI
 * error class. */
int dropin_comm_find(struct dropin_call *call, struct dropin_comm **comm);

/* Finds the members if they are not known, or else sets the communicator's reason, alike on all ranks. Gives an MPI
 * error class. */
int dropin_comm_survey(struct dropin_comm *comm);

/* A number, never 0, that stands for the two given. */
static inline uint64_t dropin_number_mix(uint64_t number, uint64_t word)
{
    number = (number ^ number >> 31) * UINT64_C(0xd6e8feb86659fd93) + word;
    number = (number ^ number >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    number ^= number >> 29;
    return number ? number : 1;
}

/* The number for the next communicator or persistent request that all ranks of this one make. */
static inline uint64_t dropin_comm_next_number(struct dropin_comm *comm)
{
    comm->children++;
    return comm->number ? dropin_number_mix(comm->number, comm->children) : 0;
}

/* The record for the next duplicate of a communicator, which the front end is to attach; NULL if there is no memory. */
struct dropin_comm *dropin_comm_duplicate(struct dropin_comm *parent);

/* Whether dropin_team_derive() can make the team. */
static inline bool dropin_comm_can_derive(const struct dropin_comm *comm)
{
    return comm->number && dropin_teams_can_be_derived();
}

/* Makes the team of a surveyed communicator that cannot derive one. It is collective, and waits for all ranks. If they
 * fail together it sets the communicator's reason. Gives MPI_SUCCESS or a failure. */
int dropin_comm_exchange_team(struct dropin_comm *comm);

/* Takes over the world's team. With NULL, everything is forwarded for `reason`. */
void dropin_comms_start(struct dropin_team *team, enum dropin_reason reason);
bool dropin_comms_are_running(void);

/* Whether they run, and with the world's team. */
bool dropin_comms_have_teams(void);

/* Lets go of every team. Later calls are forwarded. */
void dropin_comms_stop(void);

#endif
