#include "coll/schedule/check.h"

#include "coll/team/hash.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What must be the same on all ranks; 0 where a collective has no such thing. */
struct signature {
    uint32_t collective, root;
    uint16_t op, type;
    uint16_t commutative, in_place;
    uint64_t element_size, len, counts_hash;
};

/* The first sender with which a rank disagrees. */
struct complaint {
    uint64_t found, sender, sent, expected;
};

struct coll_check {
    struct signature *signatures;
    struct complaint *complaints;
    uint64_t *lens; /* what this rank sends to each, and then what each sends to it */
};

enum { COMPARE_SIGNATURES = 1, COMPARE_LENS };

lmngr_status coll_check_create(int size, struct coll_check **created)
{
    struct coll_check *check =
        malloc(sizeof *check + (size_t)size * (sizeof(struct signature) + sizeof(struct complaint) + sizeof(uint64_t)));
    if (!check)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to check the arguments of %d ranks; free some", size);
    check->signatures = (struct signature *)(check + 1);
    check->complaints = (struct complaint *)(check->signatures + size);
    check->lens = (uint64_t *)(check->complaints + size);
    *created = check;
    return LMNGR_OK;
}

static uint64_t hash_of_lens(const lmcoll_task *task, const size_t *counts)
{
    uint64_t hash = COLL_HASH_START;
    for (int rank = 0; rank < task->size; rank++) {
        uint64_t len = counts[rank] * task->unit;
        hash = coll_hash(hash, &len, sizeof len);
    }
    return hash;
}

static struct signature sign(const struct coll_call *call)
{
    const lmcoll_task *task = &call->task;
    lmcoll_collective collective = call->task.collective;
    const size_t *counts = collective == LMCOLL_ALLGATHERV       ? task->out.counts
                           : collective == LMCOLL_REDUCE_SCATTER ? task->in.counts
                                                                 : NULL;
    return (struct signature){.collective = collective,
                              .root = (uint32_t)task->root,
                              .op = call->averages ? LMCOLL_AVG : call->task.op,
                              .type = call->task.type,
                              .commutative = call->commutative,
                              .in_place = coll_is_one_of(collective, COLL_ALLTOALLS) && task->in_place,
                              .element_size = coll_is_one_of(collective, COLL_REDUCTIONS) ? task->unit : 0,
                              .len = coll_is_one_of(collective, COLL_COUNTED) ? 0 : task->len,
                              .counts_hash = counts ? hash_of_lens(task, counts) : 0};
}

static const char *name_in(const char *const *names, size_t count, size_t index)
{
    return index < count ? names[index] : "something unknown";
}

/* Says what a rank did, in the first respect in which it differs from `other`. */
static void describe(const struct signature *own, const struct signature *other, char *text, size_t room)
{
    if (own->collective != other->collective)
        snprintf(text, room, "called %s", name_in(bcol_collective_names, BCOL_COLLECTIVE_COUNT, own->collective));
    else if (own->root != other->root)
        snprintf(text, room, "passed root %u", own->root);
    else if (own->op != other->op)
        snprintf(text, room, "passed %s",
                 own->op == LMCOLL_USER_OP ? "a user operation"
                 : own->op == LMCOLL_AVG   ? "AVG"
                                           : name_in(bcol_op_names, BCOL_OP_COUNT, own->op));
    else if (own->type != other->type)
        snprintf(text, room, "passed %s", name_in(bcol_type_names, BCOL_TYPE_COUNT, own->type));
    else if (own->commutative != other->commutative)
        snprintf(text, room, "passed an operation that %s", own->commutative ? "commutes" : "does not commute");
    else if (own->element_size != other->element_size)
        snprintf(text, room, "passed elements of %zu bytes", (size_t)own->element_size);
    else if (own->len != other->len)
        snprintf(text, room, "passed %zu bytes", (size_t)own->len);
    else if (own->in_place != other->in_place)
        snprintf(text, room, "%s in place", own->in_place ? "is" : "is not");
    else
        snprintf(text, room, "passed counts with checksum %04x", (unsigned)(own->counts_hash >> 32 & 0xffff));
}

static lmngr_status compare_signatures(const struct signature *signatures, const struct coll_call *call)
{
    for (int rank = 1; rank < call->task.size; rank++) {
        if (memcmp(&signatures[rank], &signatures[0], sizeof *signatures) == 0)
            continue;
        char theirs[96], first[96];
        describe(&signatures[rank], &signatures[0], theirs, sizeof theirs);
        describe(&signatures[0], &signatures[rank], first, sizeof first);
        return LMI_FAIL(LMNGR_ERR_MISMATCH, "%s: rank %d %s, rank 0 %s", bcol_collective_names[call->task.collective],
                        rank, theirs, first);
    }
    return LMNGR_OK;
}

static size_t len_for_neighbor(const lmcoll_task *task, const lmcoll_blocks *blocks, const int *ranks, size_t count,
                               int peer)
{
    size_t len = 0;
    for (size_t i = 0; i < count; i++)
        len += ranks[i] == peer ? blocks->counts[i] * task->unit : 0;
    return len;
}

/* What this rank thinks goes from one rank to another in a pairwise collective; it is one of the two. */
static size_t len_between(const struct coll_call *call, int from, int to)
{
    const lmcoll_task *task = &call->task;
    if ((call->task.collective == LMCOLL_GATHERV && to != task->root) ||
        (call->task.collective == LMCOLL_SCATTERV && from != task->root) || from == to)
        return 0;
    const lmcoll_neighbors *lists = &call->neighbors;
    if (task->collective == LMCOLL_NEIGHBOR_ALLTOALLV)
        return from == task->me ? len_for_neighbor(task, &task->in, lists->destinations, lists->destination_count, to)
                                : len_for_neighbor(task, &task->out, lists->sources, lists->source_count, from);
    const lmcoll_blocks *blocks = from == task->me ? &task->in : &task->out;
    return blocks->counts ? blocks->counts[from == task->me ? to : from] * task->unit : task->len;
}

static struct complaint find_complaint(const uint64_t *lens, const struct coll_call *call)
{
    for (int sender = 0; sender < call->task.size; sender++) {
        size_t expected = len_between(call, sender, call->task.me);
        if (lens[sender] != expected)
            return (struct complaint){true, (uint64_t)sender, lens[sender], expected};
    }
    return (struct complaint){0};
}

static lmngr_status report_complaints(const struct complaint *complaints, const struct coll_call *call)
{
    for (int rank = 0; rank < call->task.size; rank++)
        if (complaints[rank].found)
            return LMI_FAIL(LMNGR_ERR_MISMATCH, "%s: rank %zu sends %zu bytes to rank %d, which expects %zu",
                            bcol_collective_names[call->task.collective], (size_t)complaints[rank].sender,
                            (size_t)complaints[rank].sent, rank, (size_t)complaints[rank].expected);
    return LMNGR_OK;
}

static lmngr_status run_in_place(lmcoll_args *next, lmcoll_collective collective, void *table, size_t entry_len)
{
    *next = (lmcoll_args){.collective = collective, .send = LMCOLL_IN_PLACE, .recv = table, .count = entry_len};
    return LMNGR_PENDING;
}

lmngr_status coll_check_step(struct coll_check *check, const struct coll_call *call, int step, lmcoll_args *next)
{
    int me = call->task.me;
    if (step < COMPARE_SIGNATURES) {
        check->signatures[me] = sign(call);
        return run_in_place(next, LMCOLL_ALLGATHER, check->signatures, sizeof *check->signatures);
    }
    if (step == COMPARE_SIGNATURES) {
        lmngr_status status = compare_signatures(check->signatures, call);
        if (status != LMNGR_OK || !coll_is_one_of(call->task.collective, COLL_PAIRWISE))
            return status;
        for (int rank = 0; rank < call->task.size; rank++)
            check->lens[rank] = len_between(call, me, rank);
        return run_in_place(next, LMCOLL_ALLTOALL, check->lens, sizeof *check->lens);
    }
    if (step == COMPARE_LENS) {
        check->complaints[me] = find_complaint(check->lens, call);
        return run_in_place(next, LMCOLL_ALLGATHER, check->complaints, sizeof *check->complaints);
    }
    return report_complaints(check->complaints, call);
}
