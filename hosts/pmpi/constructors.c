/* The calls that make communicators, in which each gets its number. All ranks of a parent make its children in one
 * order, so most numbers follow from the parent's. Where ranks must exchange something they do it here, since these
 * calls wait for all ranks anyway. */
#include "hosts/pmpi/comm.h"
#include "hosts/pmpi/progress.h"
#include "hosts/pmpi/words.h"

enum origin {
    DUPLICATE,
    PART,    /* made by all ranks of the parent */
    SUBGROUP /* made only by its own ranks */
};

atomic_bool dropin_has_session_comms;

/* This rank in the world and a count, which together occur only once in the job. */
static void take_unique_pair(int pair[2])
{
    static atomic_uint count;
    PMPI_Comm_rank(MPI_COMM_WORLD, &pair[0]);
    pair[1] = (int)count++;
}

static uint64_t number_of(const int pair[2])
{
    /* From 0, since no communicator has that number to make others from. */
    return dropin_number_mix(0, (uint64_t)pair[0] << 32 | (unsigned)pair[1]);
}

static int broadcast_number(struct dropin_comm *comm)
{
    int pair[2];
    take_unique_pair(pair);
    dropin_calling_host = true;
    int code = DROPIN_BLOCK_IN_HOST(DROPIN_HOST(Bcast)(pair, 2, MPI_INT, 0, comm->handle));
    dropin_calling_host = false;
    if (code != MPI_SUCCESS)
        return dropin_network_failed("MPI_Bcast", code);
    comm->number = number_of(pair);
    return MPI_SUCCESS;
}

/* Gives the number too. */
static int exchange_members(struct dropin_comm *comm)
{
    struct dropin_members *members = dropin_members_create(comm->size);
    if (!members)
        return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory for the list of %d ranks", comm->size);
    int own[2], *words = members->ranks;
    take_unique_pair(own);
    dropin_calling_host = true;
    int code = DROPIN_BLOCK_IN_HOST(DROPIN_HOST(Allgather)(own, 2, MPI_INT, words, 2, MPI_INT, comm->handle));
    dropin_calling_host = false;
    if (code != MPI_SUCCESS) {
        dropin_members_release(members);
        return dropin_network_failed("MPI_Allgather", code);
    }
    comm->number = number_of(words);
    for (size_t i = 0; i < (size_t)comm->size; i++)
        members->ranks[i] = words[2 * i];
    dropin_members_count_nodes(members);
    dropin_members_release(comm->members);
    comm->members = members;
    return MPI_SUCCESS;
}

static int attach_duplicate(struct dropin_comm *parent, MPI_Comm handle, struct dropin_comm **record)
{
    struct dropin_comm *comm = dropin_comm_duplicate(parent);
    if (comm && dropin_front_attach(handle, comm)) {
        *record = dropin_comm_remember(handle, comm);
        return MPI_SUCCESS;
    }
    if (comm)
        dropin_comm_release(comm);
    return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory to keep track of a communicator");
}

/* `parent` is NULL unless it has a number, and so only this job's ranks. */
static int give_number(struct dropin_comm *parent, enum origin origin, MPI_Comm handle, struct dropin_comm **record)
{
    /* Beyond this, an allgather is quicker than dropin_front_find_members(). */
    enum { MOST_COMPARISONS = 1 << 22 };
    if (parent && origin == DUPLICATE)
        return attach_duplicate(parent, handle, record);
    uint64_t number = parent && origin == PART ? dropin_comm_next_number(parent) : 0;
    int result = handle == MPI_COMM_NULL ? MPI_SUCCESS : dropin_comm_attach(handle, record);
    struct dropin_comm *comm = *record;
    /* Another job's ranks might not answer an exchange. */
    if (!comm || (!parent && (result = dropin_comm_survey(comm)) != MPI_SUCCESS) || comm->reason != DROPIN_HANDLED)
        return result;
    if (!parent || (size_t)comm->size * (size_t)dropin_settings.ranks > MOST_COMPARISONS)
        return exchange_members(comm);
    comm->number = number;
    return number ? MPI_SUCCESS : broadcast_number(comm);
}

static int adopt(MPI_Comm parent_handle, enum origin origin, MPI_Comm handle)
{
    if (!dropin_comms_have_teams())
        return MPI_SUCCESS;
    struct dropin_comm *parent = NULL, *comm = NULL;
    int result = dropin_comm_find(&(struct dropin_call){.comm = parent_handle}, &parent);
    if (result == MPI_SUCCESS || result == DROPIN_FORWARD)
        result = give_number(result == MPI_SUCCESS && parent->number ? parent : NULL, origin, handle, &comm);
    if (result == MPI_SUCCESS && comm && !dropin_teams_can_be_derived() &&
        (result = dropin_comm_survey(comm)) == MPI_SUCCESS && comm->reason == DROPIN_HANDLED)
        result = dropin_comm_exchange_team(comm);
    if (result == MPI_SUCCESS)
        return result;
    lmi_warn("%s", lmngr_last_error());
    result = result < 0 ? MPI_ERR_OTHER : result;
    PMPI_Comm_call_errhandler(parent_handle == MPI_COMM_NULL ? handle : parent_handle, result);
    return result;
}

#define IN_HOST(symbol, arity) DROPIN_BLOCK_IN_HOST(DROPIN_HOST_WORDS(symbol, arity)(DROPIN_WORDS(arity, )))

#define SYMBOL(symbol, arity)
#define MAKES(symbol, arity, origin)                                                                                   \
    DROPIN_DEFINE_WORDS(symbol, arity)                                                                                 \
    {                                                                                                                  \
        int code = IN_HOST(symbol, arity);                                                                             \
        return code == MPI_SUCCESS ? adopt((MPI_Comm)word1, origin, *(MPI_Comm *)word##arity) : code;                  \
    }
#define BEGINS_DUPLICATE(symbol, arity)                                                                                \
    DROPIN_DEFINE_WORDS(symbol, arity)                                                                                 \
    {                                                                                                                  \
        dropin_attributes_begin_duplicate((MPI_Comm)word1);                                                            \
        int code = DROPIN_HOST_WORDS(symbol, arity)(DROPIN_WORDS(arity, ));                                            \
        dropin_attributes_end_duplicate();                                                                             \
        return code;                                                                                                   \
    }
#include "hosts/pmpi/symbols.def"

/* A session's communicator may be made before MPI_Init, or in a program that never calls that. */
DROPIN_DEFINE_WORDS(MPI_Comm_create_from_group, 5)
{
    int code = IN_HOST(MPI_Comm_create_from_group, 5), rank;
    MPI_Comm handle = code == MPI_SUCCESS ? *(MPI_Comm *)word5 : MPI_COMM_NULL;
    if (handle == MPI_COMM_NULL)
        return code;
    PMPI_Comm_rank(handle, &rank);
    dropin_report_choose(rank == 0);
    dropin_has_session_comms = true;
    return adopt(MPI_COMM_NULL, SUBGROUP, handle);
}
