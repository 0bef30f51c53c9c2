/* How the owner of a region ends the copies of peers on its own host, which make no call to it.
 *
 * Each agent shares a table of gates, one for each region that a peer has opened. A gate is a word: a generation above
 * a count of the threads that are copying. A peer enters only while the generation is the one that it was granted. The
 * owner revokes by advancing the generation, and waits for the count to reach zero.
 *
 * A peer that is stopped inside never leaves. So its copy is a restartable sequence where the machine has those: it
 * looks at the generation again when its thread resumes, and the owner need only see that the peer is stopped. */
#ifndef NET_TRANSFER_GATES_H
#define NET_TRANSFER_GATES_H

#include "lmngr/core/error.h"
#include <linux/futex.h>
#include <lmngr/shm.h>
#include <pthread.h>
#include <stdatomic.h>

enum { MOST_GATES = 1 << 20 };

/* Sparse shared memory. */
struct gate_table {
    /* A robust mutex that the agent's thread holds, so that the kernel marks it when the process dies. */
    _Alignas(LMI_CACHE_LINE) pthread_mutex_t life;
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t gates[MOST_GATES];
};

/* The owner's side of its table. The agent's lock guards it. */
struct gates {
    struct gate_table *table; /* NULL if the agent shares no memory */
    lmngr_shm_key key;
    lmngr_nc *shm;
    lmngr_pool *pool;
    lmngr_block *block;
    uint32_t used, *spares, spare_count, spare_capacity;
};

/* A failure leaves `table` NULL. */
void lmi_gates_open(struct gates *gates);
void lmi_gates_close(struct gates *gates);

/* False if there is none. */
bool lmi_gate_take(struct gates *gates, uint32_t *gate, uint32_t *generation);
/* For a gate that has been revoked, and that no living process is inside. */
void lmi_gate_give_back(struct gates *gates, uint32_t gate);

/* Whether a signal has stopped every thread of the key's owner, so that none is inside a system call. A tracer does
 * not count, since it can stop a thread that has entered one. */
bool lmi_process_is_stopped(const lmngr_shm_key *key);

static inline void gate_revoke(_Atomic uint64_t *gate)
{
    atomic_fetch_add(gate, UINT64_C(1) << 32);
}

/* Pairs with gate_leave(): once it is true, the peer's stores have landed. */
static inline bool gate_is_empty(_Atomic uint64_t *gate)
{
    return (uint32_t)atomic_load_explicit(gate, memory_order_acquire) == 0;
}

static inline bool gate_is_open(_Atomic uint64_t *gate, uint32_t generation)
{
    return atomic_load_explicit(gate, memory_order_relaxed) >> 32 == generation;
}

static inline bool gate_enter(_Atomic uint64_t *gate, uint32_t generation)
{
    uint64_t word = atomic_load_explicit(gate, memory_order_relaxed);
    while (word >> 32 == generation)
        if (atomic_compare_exchange_weak(gate, &word, word + 1))
            return true;
    return false;
}

static inline void gate_leave(_Atomic uint64_t *gate)
{
    atomic_fetch_sub_explicit(gate, 1, memory_order_release);
}

/* One load. It turns false before the owner's process id can be used again. */
static inline bool gate_owner_lives(const struct gate_table *table)
{
    return __atomic_load_n(&table->life.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK;
}

#endif
