#include "hosts/mpi/userop.h"

#include <stdlib.h>

enum { BATCH_BYTES = 16 << 10, MOST_PADDING = 4096 };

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

static int place_operands(struct dropin_user_op *user, size_t longest)
{
    MPI_Count first_byte, reach;
    PMPI_Type_get_true_extent_x(user->type, &first_byte, &reach);
    size_t step = (size_t)labs(user->layout->extent);
    user->batch = lmi_min(longest, lmi_max(BATCH_BYTES / lmi_max(step, user->layout->size), 1));
    /* A function that assigns whole structs also touches what lies before the first member and after the last. */
    size_t padding = lmi_min(step, MOST_PADDING), later_elements = (user->batch - 1) * step;
    size_t before = padding + (user->layout->extent < 0 ? later_elements : 0);
    size_t span = lmi_align_up((size_t)reach + later_elements + 2 * padding + LMI_CACHE_LINE, LMI_CACHE_LINE);
    char *memory = dropin_scratch_take(&user->scratch, 2 * span);
    if (!memory)
        return LMNGR_ERR_NOMEM;
    user->left = lmi_align_up((uintptr_t)memory + before - (uintptr_t)first_byte, LMI_CACHE_LINE);
    user->right = user->left + span;
    return MPI_SUCCESS;
}

int dropin_user_op_open(struct dropin_user_op *user, MPI_Op op, const struct dropin_view *view)
{
    int commutative = 0;
    PMPI_Op_commutative(op, &commutative);
    user->native = (lmcoll_user_op){.struct_size = sizeof user->native,
                                    .combine = combine,
                                    .arg = user,
                                    .element_size = lmi_max(view->element_size, 1),
                                    .flags = commutative ? LMCOLL_OP_COMMUTATIVE : 0};
    user->op = op;
    user->type = view->buffer->type;
    user->layout = view->layout;
    user->scratch.heap = NULL;
    return view->element_size > 0 ? place_operands(user, view->longest) : MPI_SUCCESS;
}

void dropin_user_op_close(struct dropin_user_op *user)
{
    free(user->scratch.heap);
}
