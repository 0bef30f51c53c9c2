/* A module from outside, over memory that the launcher shares with its ranks. It checks what the library promises it,
 * counts what it is asked, and fails where it is told to. Each rank is a process, and sets up its own. */
#ifndef MODULE_PROBE_H
#define MODULE_PROBE_H

#include "tests/coll/harness/cases.h"
#include <lmngr/bcol.h>

#define BIT(name) (UINT64_C(1) << LMCOLL_##name)

enum { PROBE_RANKS = 8, PROBE_LEVELS = 2, PROBE_VECTOR = 320 * 1024, PROBE_RING = 40009 };
enum { MESSAGES = 1, OPERATIONS = 2 };

enum callback { NOWHERE, OPEN, JOIN, PORT_OPEN, PORT_JOIN, GROUP_OPEN, LINK_OPEN, SEND, PEEK, RELEASE, OPERATION };

struct probe {
    lmcoll_module module;

    lmcoll_operation offer;       /* for each of `collectives` at each of `levels`; by default anything anywhere */
    uint64_t collectives, levels; /* sets of bits */
    size_t carriers;

    struct fault {
        enum callback callback;
        int status;   /* LMNGR_OK makes it give an object that does not name its owner */
        bool is_mute; /* it gives no reason */
    } fault;

    size_t opens, sends, carried, tasks[PROBE_LEVELS], objects;
};

/* The launcher calls it in place of job_run(). */
void probe_job(struct job job, rank_body *body);

/* A probe that has MESSAGES, OPERATIONS or both. The caller may alter it, and then registers it. */
struct probe *probe_create(const char *name, int priority, unsigned kinds);
struct probe *probe_register(const char *name, int priority, unsigned kinds);

size_t probe_tasks(const struct probe *probe);
void require_transports(lmcoll_team *team, const char *transports);

/* ---- Among the probe's own files ---- */

/* A port's part of the shared memory. */
struct area {
    _Atomic uint64_t failure;
    struct ring {
        atomic_size_t written, read;
        char bytes[PROBE_RING];
    } from[PROBE_RANKS];
    struct board {
        atomic_size_t posted, finished;
        _Alignas(64) char vector[PROBE_VECTOR];
    } boards[PROBE_LEVELS];
};

struct probe_port {
    lmcoll_port base;
    struct probe *probe;
    int size, me;
    const uint32_t *ids;
};

struct area *probe_area(const struct probe_port *port, int member);
/* LMNGR_OK, unless the probe's fault is an error in this callback. */
lmngr_status probe_enter(const struct probe *probe, enum callback callback);
/* The probe counts these, so that a leak shows in every build. */
void *probe_allocate(struct probe *probe, size_t len);
void probe_free(struct probe *probe, void *object);

void probe_add_messages(lmcoll_module *module);
void probe_add_operations(lmcoll_module *module);

#endif
