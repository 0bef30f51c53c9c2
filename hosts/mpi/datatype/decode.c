/* Reads how a datatype was constructed, and builds its layout. */
#include "hosts/mpi/datatype/datatype.h"

#include <stdlib.h>
#include <string.h>

struct envelope {
    MPI_Count ints, addresses, large_counts, types;
    int combiner;
};

/* A constructor's arguments. `numbers` has them in the order of its parameters whatever their C types, but only after
 * widen_numbers(). */
struct contents {
    int combiner;
    MPI_Count *numbers;
    int *ints;
    MPI_Aint *addresses;
    MPI_Datatype *types;
    size_t type_count;
    _Alignas(MPI_Count) char local[64]; /* enough for a vector */
};

static int no_memory(void)
{
    return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory to describe the datatype");
}

static struct envelope read_envelope(MPI_Datatype handle)
{
    struct envelope envelope = {.combiner = MPI_COMBINER_NAMED};
#if MPI_VERSION >= 4
    /* The host at run time may be older than its header. */
    __typeof__(&PMPI_Type_get_envelope_c) read_large = DROPIN_HOST(Type_get_envelope_c);
    if (read_large) {
        read_large(handle, &envelope.ints, &envelope.addresses, &envelope.large_counts, &envelope.types,
                   &envelope.combiner);
        return envelope;
    }
#endif
    int ints = 0, addresses = 0, types = 0;
    PMPI_Type_get_envelope(handle, &ints, &addresses, &types, &envelope.combiner);
    envelope = (struct envelope){ints, addresses, 0, types, envelope.combiner};
    return envelope;
}

int dropin_type_combiner(MPI_Datatype handle)
{
    return read_envelope(handle).combiner;
}

static bool is_predefined(int combiner)
{
    return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_INTEGER ||
           combiner == MPI_COMBINER_F90_REAL || combiner == MPI_COMBINER_F90_COMPLEX;
}

/* Addresses follow the ints. Large counts stand in for them all, but for the ints around an array's sizes. */
static MPI_Count leading_ints(struct envelope sizes)
{
    if (sizes.large_counts == 0)
        return sizes.ints;
    return sizes.combiner == MPI_COMBINER_DARRAY ? 3 : sizes.combiner == MPI_COMBINER_SUBARRAY ? 1 : 0;
}

static void widen_numbers(struct envelope sizes, const struct contents *contents)
{
    MPI_Count leading = leading_ints(sizes);
    for (MPI_Count i = 0; i < leading; i++)
        contents->numbers[i] = contents->ints[i];
    for (MPI_Count i = leading; i < sizes.ints; i++)
        contents->numbers[i + sizes.large_counts] = contents->ints[i];
    for (MPI_Count i = 0; i < sizes.addresses; i++)
        contents->numbers[sizes.ints + sizes.large_counts + i] = contents->addresses[i];
}

/* One allocation holds all four arrays, the widest first. */
static bool read_contents(MPI_Datatype handle, struct envelope sizes, struct contents *contents)
{
    size_t numbers = (size_t)(sizes.ints + sizes.addresses + sizes.large_counts);
    size_t bytes = numbers * sizeof(MPI_Count) + (size_t)sizes.addresses * sizeof(MPI_Aint) +
                   (size_t)sizes.types * sizeof(MPI_Datatype) + (size_t)sizes.ints * sizeof(int);
    contents->combiner = sizes.combiner;
    if (!(contents->numbers = bytes <= sizeof contents->local ? (void *)contents->local : malloc(bytes)))
        return false;
    contents->addresses = (MPI_Aint *)(contents->numbers + numbers);
    contents->types = (MPI_Datatype *)(contents->addresses + sizes.addresses);
    contents->ints = (int *)(contents->types + sizes.types);
    contents->type_count = (size_t)sizes.types;
    if (sizes.large_counts == 0)
        PMPI_Type_get_contents(handle, (int)sizes.ints, (int)sizes.addresses, (int)sizes.types, contents->ints,
                               contents->addresses, contents->types);
#if MPI_VERSION >= 4
    if (sizes.large_counts > 0) {
        DROPIN_HOST(Type_get_contents_c)
        (handle, sizes.ints, sizes.addresses, sizes.large_counts, sizes.types, contents->ints, contents->addresses,
         contents->numbers + leading_ints(sizes), contents->types);
    }
#endif
    return true;
}

static void free_contents(struct contents *contents)
{
    for (size_t i = 0; i < contents->type_count; i++)
        if (!dropin_type_find(contents->types[i])->handle && !is_predefined(dropin_type_combiner(contents->types[i])))
            DROPIN_HOST(Type_free)(&contents->types[i]);
    if ((char *)contents->numbers != contents->local)
        free(contents->numbers);
}

/* Appends `count` blocks of `length` children, `stride` bytes apart. */
static bool add_blocks(struct dropin_layout *layout, MPI_Count offset, MPI_Count count, MPI_Count length,
                       MPI_Count stride, struct dropin_layout *child)
{
    struct dropin_layout *block = dropin_layout_create(1, stride);
    if (!block)
        return false;
    dropin_layout_add(block, 0, (size_t)length, child);
    dropin_layout_add(layout, offset, (size_t)count, block);
    dropin_layout_release(block);
    return true;
}

/* Of `size` positions, those in `blocks` blocks of `length`, `period` apart from `first` on, and `rest` in one more. */
struct dimension {
    MPI_Count size, first, blocks, length, period, rest;
};

/* The numbers are ndims, sizes[], subsizes[], starts[] and order. */
static struct dimension subarray_dimension(const MPI_Count *numbers, MPI_Count index)
{
    const MPI_Count dims = numbers[0], *own = numbers + 1 + index;
    return (struct dimension){.size = own[0], .first = own[2 * dims], .rest = own[dims]};
}

/* The numbers are size, rank, ndims, gsizes[], distribs[], dargs[], psizes[] and order. */
static struct dimension darray_dimension(const MPI_Count *numbers, MPI_Count index)
{
    const MPI_Count dims = numbers[2], *own = numbers + 3 + index, *grid = numbers + 3 + 3 * dims;
    MPI_Count size = own[0], distribution = own[dims], length = own[2 * dims], coordinate = numbers[1];
    for (MPI_Count later = index + 1; later < dims; later++)
        coordinate /= grid[later];
    coordinate %= grid[index];
    if (distribution == MPI_DISTRIBUTE_NONE)
        length = size;
    else if (length == MPI_DISTRIBUTE_DFLT_DARG)
        length = distribution == MPI_DISTRIBUTE_CYCLIC ? 1 : (size + grid[index] - 1) / grid[index];
    MPI_Count first = coordinate * length, period = grid[index] * length;
    MPI_Count blocks = period > 0 && size - first >= length ? (size - first - length) / period + 1 : 0;
    MPI_Count rest = size - first - blocks * period;
    return (struct dimension){size, first, blocks, length, period, rest > 0 ? rest : 0};
}

static struct dropin_layout *select_positions(struct dimension dimension, struct dropin_layout *inner)
{
    MPI_Count step = inner->extent;
    struct dropin_layout *outer = dropin_layout_create(2, dimension.size * step);
    if (!outer || !add_blocks(outer, dimension.first * step, dimension.blocks, dimension.length,
                              dimension.period * step, inner)) {
        dropin_layout_release(outer);
        return NULL;
    }
    dropin_layout_add(outer, (dimension.first + dimension.blocks * dimension.period) * step, (size_t)dimension.rest,
                      inner);
    return outer;
}

static bool add_array(struct dropin_layout *layout, const struct contents *contents, struct dropin_layout *child)
{
    const MPI_Count *numbers = contents->numbers;
    bool distributed = contents->combiner == MPI_COMBINER_DARRAY;
    MPI_Count dims = numbers[distributed ? 2 : 0], order = numbers[distributed ? 3 + 4 * dims : 1 + 3 * dims];
    struct dropin_layout *inner = dropin_layout_retain(child);
    for (MPI_Count i = 0; inner && i < dims; i++) {
        MPI_Count index = order == MPI_ORDER_C ? dims - 1 - i : i;
        struct dropin_layout *outer = select_positions(
            distributed ? darray_dimension(numbers, index) : subarray_dimension(numbers, index), inner);
        dropin_layout_release(inner);
        inner = outer;
    }
    if (!inner)
        return false;
    dropin_layout_add(layout, 0, 1, inner);
    dropin_layout_release(inner);
    return true;
}

/* The numbers are count, one block length or one for each block, and the displacements in units of `unit` bytes. */
static void add_indexed(struct dropin_layout *layout, const MPI_Count *numbers, bool one_length, MPI_Count unit,
                        struct dropin_layout *child)
{
    const MPI_Count *lengths = numbers + 1, *displacements = lengths + (one_length ? 1 : numbers[0]);
    dropin_layout_add_listed(layout, (size_t)numbers[0], lengths, !one_length, displacements, unit, child);
}

static int add_children(struct dropin_layout *layout, const struct contents *contents, struct dropin_layout *child)
{
    const MPI_Count *numbers = contents->numbers;
    int combiner = contents->combiner;
    switch (combiner) {
    case MPI_COMBINER_DUP:
    case MPI_COMBINER_RESIZED:
    case MPI_COMBINER_CONTIGUOUS:
        dropin_layout_add(layout, 0, combiner == MPI_COMBINER_CONTIGUOUS ? (size_t)numbers[0] : 1, child);
        return MPI_SUCCESS;
    case MPI_COMBINER_VECTOR:
    case MPI_COMBINER_HVECTOR: {
        MPI_Count stride = numbers[2] * (combiner == MPI_COMBINER_VECTOR ? child->extent : 1);
        return add_blocks(layout, 0, numbers[0], numbers[1], stride, child) ? MPI_SUCCESS : no_memory();
    }
    case MPI_COMBINER_INDEXED:
    case MPI_COMBINER_INDEXED_BLOCK:
        add_indexed(layout, numbers, combiner == MPI_COMBINER_INDEXED_BLOCK, child->extent, child);
        return MPI_SUCCESS;
    case MPI_COMBINER_HINDEXED:
    case MPI_COMBINER_HINDEXED_BLOCK:
        add_indexed(layout, numbers, combiner == MPI_COMBINER_HINDEXED_BLOCK, 1, child);
        return MPI_SUCCESS;
    case MPI_COMBINER_SUBARRAY:
    case MPI_COMBINER_DARRAY:
        return add_array(layout, contents, child) ? MPI_SUCCESS : no_memory();
    default:
        return LMI_FAIL(MPI_ERR_TYPE, "the datatype's constructor (combiner %d) is unknown; run without lmngr",
                        combiner);
    }
}

/* A struct has a type for each block, and the other constructors have one in all. */
static int add_contents(struct dropin_layout *layout, const struct contents *contents)
{
    struct dropin_layout *child = NULL;
    int error = MPI_SUCCESS;
    for (size_t i = 0; error == MPI_SUCCESS && i < contents->type_count; i++) {
        if (!child || contents->types[i] != contents->types[i - 1]) {
            dropin_layout_release(child);
            if ((error = dropin_type_decode(contents->types[i], &child)) != MPI_SUCCESS)
                return error;
        }
        if (contents->combiner == MPI_COMBINER_STRUCT)
            dropin_layout_add(layout, contents->numbers[1 + contents->type_count + i], (size_t)contents->numbers[1 + i],
                              child);
        else
            error = add_children(layout, contents, child);
    }
    dropin_layout_release(child);
    return error;
}

/* Of the predefined types, only MPI_SHORT_INT has a gap before its last byte. */
static void add_predefined(struct dropin_layout *layout, MPI_Datatype handle, size_t size)
{
    size_t head = handle == MPI_SHORT_INT ? sizeof(short) : size;
    dropin_layout_add(layout, 0, head, NULL);
    dropin_layout_add(layout, sizeof(int), size - head, NULL);
}

static size_t most_parts(const struct contents *contents)
{
    int combiner = contents->combiner;
    bool listed = combiner == MPI_COMBINER_STRUCT || combiner == MPI_COMBINER_INDEXED ||
                  combiner == MPI_COMBINER_HINDEXED || combiner == MPI_COMBINER_INDEXED_BLOCK ||
                  combiner == MPI_COMBINER_HINDEXED_BLOCK;
    /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.UndefReturn): a list begins with its count. */
    return listed ? (size_t)contents->numbers[0] : 2;
}

/* Whether an indexed type is many separate blocks of one length, of a predefined type. If so it sets that length, and
 * gives the displacements. */
static const int *scattered_places(struct envelope sizes, const struct contents *contents, int *length)
{
    enum { MANY = 16 };
    bool has_lengths = sizes.combiner == MPI_COMBINER_INDEXED;
    if ((!has_lengths && sizes.combiner != MPI_COMBINER_INDEXED_BLOCK) || sizes.large_counts > 0 ||
        contents->ints[0] < MANY || !dropin_type_find(contents->types[0])->flat_size)
        return NULL;
    int count = contents->ints[0], joins = 0;
    const int *lengths = contents->ints + 1, *places = lengths + (has_lengths ? count : 1);
    if (has_lengths && memcmp(lengths, lengths + 1, (size_t)(count - 1) * sizeof *lengths) != 0)
        return NULL;
    /* Blocks that touch are better merged. A sample tells how common they are. */
    for (int sample = 0; sample < MANY; sample++) {
        const int *place = places + (ptrdiff_t)sample * (count - 1) / MANY;
        joins += (MPI_Count)place[0] + lengths[0] == place[1];
    }
    *length = lengths[0];
    return joins <= MANY / 2 ? places : NULL;
}

static int decode_derived(MPI_Datatype handle, struct envelope envelope, MPI_Count extent,
                          struct dropin_layout **layout)
{
    struct contents contents;
    if (!read_contents(handle, envelope, &contents))
        return no_memory();
    int length, error = MPI_SUCCESS;
    const int *places = scattered_places(envelope, &contents, &length);
    if (places) {
        size_t unit = dropin_type_find(contents.types[0])->flat_size;
        *layout = dropin_layout_create_placed((size_t)contents.ints[0], places, (ptrdiff_t)unit, (size_t)length * unit,
                                              extent);
    } else {
        widen_numbers(envelope, &contents);
        if ((*layout = dropin_layout_create(most_parts(&contents), extent)))
            error = add_contents(*layout, &contents);
    }
    free_contents(&contents);
    return *layout ? error : no_memory();
}

int dropin_type_decode(MPI_Datatype handle, struct dropin_layout **result)
{
    if ((*result = dropin_type_predefined_layout(handle)))
        return MPI_SUCCESS;
    MPI_Count size = 0, lower_bound, extent = 0;
    PMPI_Type_size_x(handle, &size);
    PMPI_Type_get_extent_x(handle, &lower_bound, &extent);
    struct envelope envelope = read_envelope(handle);
    struct dropin_layout *layout = NULL;
    int error = MPI_SUCCESS;
    if (size > 0 && !is_predefined(envelope.combiner))
        error = decode_derived(handle, envelope, extent, &layout);
    else if (!(layout = dropin_layout_create(2, extent)))
        error = no_memory();
    else if (size > 0)
        add_predefined(layout, handle, (size_t)size);
    if (error == MPI_SUCCESS && layout->size != (size_t)size)
        error = LMI_FAIL(MPI_ERR_TYPE,
                         "the datatype has %lld bytes, but its constructors' arguments give %zu; run "
                         "without lmngr",
                         (long long)size, layout->size);
    if (error == MPI_SUCCESS)
        *result = layout;
    else
        dropin_layout_release(layout);
    return error;
}
