/* Open MPI gives an id to another communicator once all of that one's members are done with it. So the communicators
 * with one id and one set of members come in the same order on all those members, who need only count them. */
#include "hosts/openmpi/number.h"

#include "hosts/mpi/comm/comm.h"
#include <pthread.h>

struct count {
    uint64_t key, communicators; /* a free slot has zeros */
};

/* A hash table, at most half full. */
static struct {
    pthread_mutex_t lock;
    struct count *slots;
    size_t size, used;
} counts = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct count *slot_for(struct count *slots, size_t size, uint64_t key)
{
    size_t slot = key % size;
    while (slots[slot].key && slots[slot].key != key)
        slot = (slot + 1) % size;
    return &slots[slot];
}

static bool make_room(void)
{
    if (2 * counts.used < counts.size)
        return true;
    size_t size = lmi_max(2 * counts.size, 64);
    struct count *slots = calloc(size, sizeof *slots);
    if (!slots)
        return false;
    for (size_t i = 0; i < counts.size; i++)
        if (counts.slots[i].key)
            *slot_for(slots, size, counts.slots[i].key) = counts.slots[i];
    free(counts.slots);
    counts.slots = slots;
    counts.size = size;
    return true;
}

static uint64_t count_next(uint64_t key)
{
    uint64_t number = 0;
    pthread_mutex_lock(&counts.lock);
    if (make_room()) {
        struct count *count = slot_for(counts.slots, counts.size, key);
        counts.used += !count->key;
        count->key = key;
        number = dropin_number_mix(key, ++count->communicators);
    }
    pthread_mutex_unlock(&counts.lock);
    return number;
}

uint64_t component_take_number(ompi_communicator_t *comm)
{
    uint64_t members = 0;
    for (int rank = 0; rank < ompi_comm_size(comm); rank++) {
        opal_process_name_t name = ompi_group_get_proc_name(comm->c_local_group, rank);
        members += dropin_number_mix(name.jobid, name.vpid);
    }
#if OMPI_MAJOR_VERSION >= 5
    uint64_t key =
        dropin_number_mix(dropin_number_mix(members, comm->c_contextid.cid_base), comm->c_contextid.cid_sub.u64);
    /* An id with a base comes from the runtime, and is never used again. */
    return comm->c_contextid.cid_base ? key : count_next(key);
#else
    return count_next(dropin_number_mix(members, comm->c_contextid));
#endif
}

bool dropin_front_find_members(MPI_Comm handle, int size, int *ranks)
{
    opal_jobid_t job = ompi_group_get_proc_name(handle->c_local_group, ompi_comm_rank(handle)).jobid;
    for (int rank = 0; rank < size; rank++) {
        opal_process_name_t name = ompi_group_get_proc_name(handle->c_local_group, rank);
        if (name.jobid != job)
            return false;
        ranks[rank] = (int)name.vpid;
    }
    return true;
}
