#include "hosts/mpi/work/userop.h"

#include "hosts/mpi/datatype/predefined.h"
#include <pthread.h>

enum { BATCH_BYTES = 16 << 10, MOST_PADDING = 4096 };

/* The calls whose operation the program may free before they end. */
static struct {
    pthread_mutex_t lock;
    struct dropin_user_op *first;
} holders = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The program's function gets copies: it expects the datatype's layout and alignment, and may write to both operands,
 * while ours are packed and may lie in memory that other ranks read. MPI_Reduce_local knows its language. */
static void combine(void *out, const void *left, const void *right, size_t count, void *arg)
{
    const struct dropin_user_op *user = arg;
    size_t size = user->layout->size;
    for (size_t done = 0; done < count; done += user->batch) {
        size_t elements = lmi_min(count - done, user->batch);
        dropin_unpack(user->layout, user->left, 0, elements * size, (const char *)left + done * size);
        dropin_unpack(user->layout, user->right, 0, elements * size, (const char *)right + done * size);
        PMPI_Reduce_local((void *)user->left, (void *)user->right, (int)elements, user->type, user->op);
        dropin_pack(user->layout, user->right, 0, elements * size, (char *)out + done * size);
    }
}

static bool place_operands(struct dropin_user_op *user, size_t longest, struct dropin_scratch *scratch)
{
    MPI_Count first_byte, reach;
    PMPI_Type_get_true_extent_x(user->type, &first_byte, &reach);
    size_t step = (size_t)labs(user->layout->extent);
    user->batch = lmi_min(longest, lmi_max(BATCH_BYTES / lmi_max(step, user->layout->size), 1));
    /* A function that assigns whole structs also touches what lies before the first member and after the last. */
    size_t padding = lmi_min(step, MOST_PADDING), later_elements = (user->batch - 1) * step;
    size_t before = padding + (user->layout->extent < 0 ? later_elements : 0);
    size_t span = lmi_align_up((size_t)reach + later_elements + 2 * padding + LMI_CACHE_LINE, LMI_CACHE_LINE);
    char *memory = dropin_scratch_take(scratch, 2 * span);
    if (!memory)
        return false;
    user->left = lmi_align_up((uintptr_t)memory + before - (uintptr_t)first_byte, LMI_CACHE_LINE);
    user->right = user->left + span;
    return true;
}

static void hold_handles(struct dropin_user_op *user)
{
    if (!dropin_type_find(user->type)->handle)
        PMPI_Type_contiguous(1, user->type, &user->holder);
    pthread_mutex_lock(&holders.lock);
    user->link = &holders.first;
    if ((user->next = holders.first))
        user->next->link = &user->next;
    holders.first = user;
    pthread_mutex_unlock(&holders.lock);
}

struct dropin_user_op *dropin_user_op_open(const struct dropin_call *call, const struct dropin_layout *layout,
                                           size_t longest, struct dropin_scratch *scratch)
{
    struct dropin_user_op *user = dropin_scratch_take(scratch, sizeof *user);
    if (!user)
        return NULL;
    int commutative = 0;
    PMPI_Op_commutative(call->op, &commutative);
    *user = (struct dropin_user_op){.native = {.struct_size = sizeof user->native,
                                               .combine = combine,
                                               .arg = user,
                                               .element_size = lmi_max(layout->size, 1),
                                               .flags = commutative ? LMCOLL_OP_COMMUTATIVE : 0},
                                    .op = call->op,
                                    .type = call->send.type,
                                    .layout = layout,
                                    .holder = MPI_DATATYPE_NULL};
    if (longest > 0 && !place_operands(user, longest, scratch))
        return NULL;
    if (dropin_settings.threaded || call->form != DROPIN_FORM_BLOCKING)
        hold_handles(user);
    return user;
}

/* Under the lock. Leaves the freeing to a call that holds the operation, if there is one. */
static bool pass_on_freeing(MPI_Op op)
{
    struct dropin_user_op *user = holders.first;
    while (user && user->op != op)
        user = user->next;
    if (user)
        user->op_is_freed = true;
    return user;
}

bool dropin_op_defer_free(MPI_Op op)
{
    pthread_mutex_lock(&holders.lock);
    bool held = pass_on_freeing(op);
    pthread_mutex_unlock(&holders.lock);
    return held;
}

void dropin_user_op_close(struct dropin_user_op *user)
{
    if (!dropin_settings.threaded && !user->link)
        return;
    pthread_mutex_lock(&holders.lock);
    if ((*user->link = user->next))
        user->next->link = user->link;
    bool frees = user->op_is_freed && !pass_on_freeing(user->op);
    pthread_mutex_unlock(&holders.lock);
    if (frees)
        DROPIN_HOST(Op_free)(&user->op);
    if (user->holder != MPI_DATATYPE_NULL)
        DROPIN_HOST(Type_free)(&user->holder);
}
