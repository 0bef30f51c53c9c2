/* Nested datatypes of every constructor, against the host's MPI_Pack and MPI_Unpack. */
#include "tests/mpi/harness.h"

enum { MOST = 4 };

static MPI_Aint extent_of(MPI_Datatype type)
{
    MPI_Aint lower_bound, extent;
    MPI_Type_get_extent(type, &lower_bound, &extent);
    return extent;
}

static MPI_Datatype random_type(uint64_t *state, int depth);

/* Blocks that do not overlap, in a shuffled order. The first has data: hosts misjudge the bounds of empty types. */
static int random_blocks(uint64_t *state, int *lengths, int *displs, MPI_Aint *byte_displs, MPI_Aint unit)
{
    int count = 1 + below(state, MOST), turn = below(state, count);
    for (int i = 0; i < count; i++) {
        lengths[i] = i == 0 ? 1 + below(state, 2) : below(state, 3);
        displs[i] = (i + turn) % count * 2 - 2;
        byte_displs[i] = displs[i] * unit;
    }
    return count;
}

static void make_struct(uint64_t *state, int depth, MPI_Datatype child, MPI_Datatype *type)
{
    MPI_Datatype members[] = {child, MPI_CHAR, MPI_SHORT, MPI_DOUBLE};
    if (depth > 0)
        members[2] = random_type(state, depth - 1);
    MPI_Aint displs[MOST], lower_bound, extent, end = 0;
    int lengths[MOST];
    for (int i = 0; i < MOST; i++) {
        MPI_Type_get_extent(members[i], &lower_bound, &extent);
        lengths[i] = 1 + below(state, 2);
        displs[i] = end - lower_bound;
        end += lengths[i] * extent + (MPI_Aint)below(state, 2) * 3;
    }
    MPI_Datatype unbounded;
    MPI_Type_create_struct(MOST, lengths, displs, members, &unbounded);
    MPI_Type_create_resized(unbounded, 0, end, type);
    MPI_Type_free(&unbounded);
    if (depth > 0)
        MPI_Type_free(&members[2]);
}

static void make_array(uint64_t *state, bool distributed, MPI_Datatype child, MPI_Datatype *type)
{
    int dims = 1 + below(state, 3), order = below(state, 2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    int sizes[3], parts[3], starts[3], kinds[3], blocks[3], grid[3], processes = 1;
    for (int i = 0; i < dims; i++) {
        static const int distributions[] = {MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC};
        sizes[i] = 3 + below(state, 5);
        parts[i] = 1 + below(state, sizes[i]);
        starts[i] = below(state, sizes[i] - parts[i] + 1);
        kinds[i] = distributions[below(state, 3)];
        blocks[i] = kinds[i] == MPI_DISTRIBUTE_CYCLIC && below(state, 2) ? 2 : MPI_DISTRIBUTE_DFLT_DARG;
        processes *= grid[i] = kinds[i] == MPI_DISTRIBUTE_NONE ? 1 : 1 + below(state, 2);
    }
    int rank = below(state, processes);
#if MPI_VERSION >= 4
    MPI_Count large[3][3];
    for (int i = 0; i < dims; i++)
        large[0][i] = sizes[i], large[1][i] = parts[i], large[2][i] = starts[i];
    if (below(state, 2)) {
        if (distributed)
            MPI_Type_create_darray_c(processes, rank, dims, large[0], kinds, blocks, grid, order, child, type);
        else
            MPI_Type_create_subarray_c(dims, large[0], large[1], large[2], order, child, type);
        return;
    }
#endif
    if (distributed)
        MPI_Type_create_darray(processes, rank, dims, sizes, kinds, blocks, grid, order, child, type);
    else
        MPI_Type_create_subarray(dims, sizes, parts, starts, order, child, type);
}

static void construct(uint64_t *state, int depth, MPI_Datatype child, MPI_Datatype *type)
{
    int lengths[MOST] = {0}, displs[MOST];
    MPI_Aint byte_displs[MOST], lower_bound, extent;
    MPI_Type_get_extent(child, &lower_bound, &extent);
    int count = random_blocks(state, lengths, displs, byte_displs, extent), choice = below(state, 13);
    if (choice == 0)
        MPI_Type_contiguous(count, child, type);
    else if (choice == 1)
        MPI_Type_vector(count, lengths[0], below(state, 2) ? 2 : -3, child, type);
    else if (choice == 2)
        MPI_Type_create_hvector(count, lengths[0], 2 * extent + 8, child, type);
    else if (choice == 3)
        MPI_Type_indexed(count, lengths, displs, child, type);
    else if (choice == 4)
        MPI_Type_create_hindexed(count, lengths, byte_displs, child, type);
    else if (choice == 5)
        MPI_Type_create_indexed_block(count, lengths[0], displs, child, type);
    else if (choice == 6)
        MPI_Type_create_hindexed_block(count, lengths[0], byte_displs, child, type);
    else if (choice == 7)
        make_struct(state, depth, child, type);
    else if (choice <= 9 && lower_bound == 0)
        make_array(state, choice == 9, child, type);
    else if (choice == 10)
        MPI_Type_create_resized(child, lower_bound - 8, extent + 16, type);
#if MPI_VERSION >= 4
    else if (choice == 11)
        MPI_Type_indexed_c(2, (MPI_Count[]){2, 1}, (MPI_Count[]){3, 0}, child, type);
#endif
    else
        MPI_Type_dup(child, type);
}

static MPI_Datatype random_type(uint64_t *state, int depth)
{
    const MPI_Datatype leaves[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_SHORT_INT, MPI_DOUBLE_INT};
    MPI_Datatype child = leaves[below(state, LMI_COUNT(leaves))], type;
    bool nested = depth > 0 && below(state, 4) > 0;
    if (nested)
        child = random_type(state, depth - 1);
    construct(state, nested ? depth : 0, child, &type);
    if (nested)
        MPI_Type_free(&child);
    return type;
}

static void fill(char *bytes, size_t len, uint64_t seed)
{
    for (size_t i = 0; i < len; i++)
        bytes[i] = (char)mix(seed + i);
}

/* Rank 0 describes the data by the type and the others as packed bytes, and it goes there and back. */
static void exchange(MPI_Datatype type, int count, int size, uint64_t seed)
{
    MPI_Aint first, reach;
    MPI_Type_get_true_extent(type, &first, &reach);
    size_t span = (size_t)(reach + (count - 1) * extent_of(type)), bytes = (size_t)count * (size_t)size;
    char *memory = allocate(span), *expected = allocate(span), *packed = allocate(bytes), *arrived = allocate(bytes);
    void *origin = (void *)((uintptr_t)memory - (uintptr_t)first);
    int position = 0, last = world_size - 1;
    fill(memory, span, seed);
    MPI_Pack(origin, count, type, packed, (int)bytes, &position, MPI_COMM_WORLD);
    HANDLED(world_rank == 0 ? MPI_Bcast(origin, count, type, 0, MPI_COMM_WORLD)
                            : MPI_Bcast(arrived, (int)bytes, MPI_PACKED, 0, MPI_COMM_WORLD));
    CHECK(world_rank == 0 || memcmp(arrived, packed, bytes) == 0);

    fill(packed, bytes, ~seed);
    memcpy(expected, memory, span);
    position = 0;
    MPI_Unpack(packed, (int)bytes, &position, (void *)((uintptr_t)expected - (uintptr_t)first), count, type,
               MPI_COMM_WORLD);
    HANDLED(world_rank == last ? MPI_Bcast(packed, (int)bytes, MPI_PACKED, last, MPI_COMM_WORLD)
                               : MPI_Bcast(origin, count, type, last, MPI_COMM_WORLD));
    CHECK(world_rank == last || memcmp(memory, expected, span) == 0);
    free(memory), free(expected), free(packed), free(arrived);
}

CASE(random_datatypes)
{
    for (long index = 0; index < setting("TYPES", 1500); index++) {
        uint64_t state = ((uint64_t)setting("SEED", 1) << 40) + ((uint64_t)index << 20);
        set_context("type %ld", index);
        MPI_Datatype type = random_type(&state, 2);
        MPI_Type_commit(&type);
        int size, count = 1 + below(&state, 3);
        MPI_Type_size(type, &size);
        /* Now and then, enough for a window to end at some place inside an element. */
        if (index % 64 == 0 && extent_of(type) < 4L * size)
            count += (4 << 20) / size;
        if (extent_of(type) < 1 << 20)
            exchange(type, count, size, state);
        MPI_Type_free(&type);
    }
}

/* Long lists of equal blocks, which touch or not, are each described in a way of their own. */
static MPI_Datatype long_list(int variant)
{
    enum { BLOCKS = 53 };
    int lengths[BLOCKS], places[BLOCKS], length = variant & 1 ? 3 : 1, gap = variant & 2 ? 0 : 2;
    for (int i = 0; i < BLOCKS; i++) {
        lengths[i] = length;
        places[i] = (i + 7) % BLOCKS * (length + gap) - 20;
    }
    lengths[BLOCKS - 1] -= variant % 3 == 2;
    MPI_Datatype type, child = variant & 4 ? MPI_SHORT : MPI_DOUBLE;
    if (variant % 3 == 0)
        MPI_Type_create_indexed_block(BLOCKS, length, places, child, &type);
    else
        MPI_Type_indexed(BLOCKS, lengths, places, child, &type);
    return type;
}

CASE(long_lists_of_blocks)
{
    for (int variant = 0; variant < 24; variant++) {
        set_context("variant %d", variant);
        MPI_Datatype types[2] = {long_list(variant)};
        MPI_Type_vector(3, 2, 3, types[0], &types[1]);
        for (int nested = 0; nested < 2; nested++) {
            int size;
            MPI_Type_commit(&types[nested]);
            MPI_Type_size(types[nested], &size);
            exchange(types[nested], 1, size, (uint64_t)variant);
            /* A window then ends inside a block. */
            exchange(types[nested], variant == 1 ? 2 + (4 << 20) / size : 2, size, (uint64_t)variant);
            MPI_Type_free(&types[nested]);
        }
    }
}

CASE(empty_datatypes)
{
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    int word = world_rank;
    HANDLED(world_rank ? MPI_Bcast(&word, 5, empty, 0, MPI_COMM_WORLD)
                       : MPI_Bcast(NULL, 0, MPI_INT, 0, MPI_COMM_WORLD));
    HANDLED(MPI_Allgather(NULL, 0, MPI_INT, &word, 3, empty, MPI_COMM_WORLD));
    HANDLED(MPI_Allreduce(NULL, NULL, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
    CHECK(word == world_rank);
    MPI_Type_free(&empty);
}
