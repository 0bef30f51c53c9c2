/* Every predefined type with every operation that the standard allows, against scalar code. */
#include "tests/mpi/harness.h"
#include <float.h>
#include <math.h>
#include <unistd.h>

#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

enum kind { SIGNED, UNSIGNED, REAL, LONG_REAL };
enum op { SUM, PROD, MIN, MAX, LAND, LOR, LXOR, BAND, BOR, BXOR, MINLOC, MAXLOC, OPS };
enum {
    COMPLEX = 1 << SUM | 1 << PROD,
    FLOATING = COMPLEX | 1 << MIN | 1 << MAX,
    LOGICAL = 1 << LAND | 1 << LOR | 1 << LXOR,
    BITWISE = 1 << BAND | 1 << BOR | 1 << BXOR,
    FORTRAN = FLOATING | BITWISE,
    INTEGER = FORTRAN | LOGICAL,
    PAIR = 1 << MINLOC | 1 << MAXLOC,
    GAP = 0x77
};

struct field {
    enum kind kind;
    size_t size, offset;
};

struct type {
    const char *name;
    MPI_Datatype handle;
    unsigned ops;
    struct field first, second; /* the second is an imaginary part or an index, if it has a size */
};

/* Integers keep their bits, so that they wrap; floating values are small and whole, so that results are exact. */
struct value {
    uint64_t first, second;
};

static void store(char *element, struct field field, uint64_t value)
{
    char *to = element + field.offset;
    int64_t whole = (int64_t)value;
    if (field.kind == LONG_REAL)
        memcpy(to, &(long double){(long double)whole}, field.size);
    else if (field.kind == REAL && field.size == 4)
        memcpy(to, &(float){(float)whole}, 4);
    else if (field.kind == REAL && field.size == 8)
        memcpy(to, &(double){(double)whole}, 8);
    else if (field.kind == REAL)
        memcpy(to, &(quad){(quad)whole}, field.size);
    else
        memcpy(to, &value, field.size);
}

static bool holds(const char *element, struct field field, uint64_t value)
{
    union {
        float single;
        double twice;
        long double extended;
        quad quadruple;
    } found = {0};
    int64_t whole = (int64_t)value;
    memcpy(&found, element + field.offset, field.size);
    if (field.kind == LONG_REAL)
        return found.extended == (long double)whole;
    if (field.kind != REAL)
        return memcmp(element + field.offset, &value, field.size) == 0;
    return field.size == 4   ? found.single == (float)whole
           : field.size == 8 ? found.twice == (double)whole
                             : found.quadruple == (quad)whole;
}

static struct value input(const struct type *type, int rank, int index)
{
    uint64_t bits = mix((uint64_t)rank << 32 | (uint64_t)index), spare = 64 - 8 * lmi_min(type->first.size, 8);
    if (type->ops == LOGICAL)
        return (struct value){bits & 1, 0};
    if (type->first.kind >= REAL || type->ops == PAIR)
        return (struct value){bits % 5 - 2, type->second.size ? (bits >> 8) % 5 - 2 : 0};
    bits = bits % 4 == 0 ? 0 : bits << spare;
    return (struct value){type->first.kind == SIGNED ? (uint64_t)((int64_t)bits >> spare) : bits >> spare, 0};
}

static struct value combine(const struct type *type, enum op op, struct value a, struct value b)
{
    uint64_t x = a.first, y = b.first;
    bool less = type->first.kind == UNSIGNED ? x < y : (int64_t)x < (int64_t)y;
    if (op == SUM)
        return (struct value){x + y, a.second + b.second};
    if (op == PROD)
        return (struct value){x * y - a.second * b.second, x * b.second + a.second * y};
    if (op >= MINLOC && x == y)
        return (int64_t)a.second < (int64_t)b.second ? a : b;
    if (op <= MAX || op >= MINLOC)
        return less == (op == MIN || op == MINLOC) ? a : b;
    const uint64_t results[] = {x && y, x || y, !x != !y, x & y, x | y, x ^ y};
    return (struct value){results[op - LAND], 0};
}

static bool in_field(struct field field, size_t byte)
{
    return byte - field.offset < field.size;
}

static void check_element(const struct type *type, enum op op, const char *element, size_t extent, int index)
{
    struct value expected = input(type, 0, index);
    for (int rank = 1; rank < world_size; rank++)
        expected = combine(type, op, expected, input(type, rank, index));
    CHECK(holds(element, type->first, expected.first));
    CHECK(type->second.size == 0 || holds(element, type->second, expected.second));
    for (size_t byte = 0; byte < extent; byte++)
        CHECK(in_field(type->first, byte) || in_field(type->second, byte) || element[byte] == GAP);
}

static void check_reduction(const struct type *type, enum op op, int count, size_t misalignment)
{
    const MPI_Op handles[OPS] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_LAND,   MPI_LOR,
                                 MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MINLOC, MPI_MAXLOC};
    MPI_Aint lower_bound, signed_extent;
    MPI_Type_get_extent(type->handle, &lower_bound, &signed_extent);
    /* A host may have the name of an optional Fortran type and not the type. */
    if (signed_extent == 0)
        return;
    size_t extent = (size_t)signed_extent, bytes = misalignment + ((size_t)count + 1) * extent;
    char *send = allocate(bytes), *recv = memset(allocate(bytes), GAP, bytes);
    for (int i = 0; i < count; i++) {
        struct value value = input(type, world_rank, i);
        store(send + misalignment + (size_t)i * extent, type->first, value.first);
        if (type->second.size)
            store(send + misalignment + (size_t)i * extent, type->second, value.second);
    }
    set_context("%s, operation %d, count %d", type->name, op, count);
    HANDLED(MPI_Allreduce(send + misalignment, recv + misalignment, count, type->handle, handles[op], MPI_COMM_WORLD));
    for (int i = 0; i < count; i++)
        check_element(type, op, recv + misalignment + (size_t)i * extent, extent, i);
    CHECK(recv[bytes - extent] == GAP);
    free(send);
    free(recv);
}

/* clang-format off */
#define ONE(handle, ops, kind, size) {#handle, handle, ops, {kind, size, 0}, {0}}
#define TWO(handle, ops, kind, size) {#handle, handle, ops, {kind, size, 0}, {kind, size, size}}
#define WITH_INT(handle, kind, size) {#handle, handle, PAIR, {kind, size, 0}, {SIGNED, 4, (size) < 4 ? 4 : (size)}}

CASE(every_type_and_operation)
{
    enum { LONG = sizeof(long double) };
    MPI_Datatype kind_integer, kind_double, kind_complex;
    MPI_Type_create_f90_integer(4, &kind_integer);
    MPI_Type_create_f90_real(12, MPI_UNDEFINED, &kind_double);
    MPI_Type_create_f90_complex(6, 30, &kind_complex);
#ifdef OPEN_MPI
    MPI_Datatype kind_extended;
    MPI_Type_create_f90_real(18, MPI_UNDEFINED, &kind_extended);
#endif
    const struct type types[] = {
#ifdef OPEN_MPI
        ONE(kind_extended, FLOATING, LONG_REAL, LONG),
#endif
        ONE(MPI_SIGNED_CHAR, INTEGER, SIGNED, 1), ONE(MPI_UNSIGNED_CHAR, INTEGER, UNSIGNED, 1),
        ONE(MPI_SHORT, INTEGER, SIGNED, 2),       ONE(MPI_UNSIGNED_SHORT, INTEGER, UNSIGNED, 2),
        ONE(MPI_INT, INTEGER, SIGNED, 4),         ONE(MPI_UNSIGNED, INTEGER, UNSIGNED, 4),
        ONE(MPI_LONG, INTEGER, SIGNED, 8),        ONE(MPI_UNSIGNED_LONG, INTEGER, UNSIGNED, 8),
        ONE(MPI_LONG_LONG, INTEGER, SIGNED, 8),   ONE(MPI_UNSIGNED_LONG_LONG, INTEGER, UNSIGNED, 8),
        ONE(MPI_INT8_T, INTEGER, SIGNED, 1),      ONE(MPI_UINT8_T, INTEGER, UNSIGNED, 1),
        ONE(MPI_INT16_T, INTEGER, SIGNED, 2),     ONE(MPI_UINT16_T, INTEGER, UNSIGNED, 2),
        ONE(MPI_INT32_T, INTEGER, SIGNED, 4),     ONE(MPI_UINT32_T, INTEGER, UNSIGNED, 4),
        ONE(MPI_INT64_T, INTEGER, SIGNED, 8),     ONE(MPI_UINT64_T, INTEGER, UNSIGNED, 8),
        ONE(MPI_CHAR, INTEGER, (char)-1 < 0 ? SIGNED : UNSIGNED, 1), ONE(MPI_BYTE, BITWISE, UNSIGNED, 1),
        ONE(MPI_AINT, FORTRAN, SIGNED, 8), ONE(MPI_OFFSET, FORTRAN, SIGNED, 8), ONE(MPI_COUNT, FORTRAN, SIGNED, 8),
        ONE(MPI_INTEGER, FORTRAN, SIGNED, 4),  ONE(MPI_INTEGER1, FORTRAN, SIGNED, 1),
        ONE(MPI_INTEGER2, FORTRAN, SIGNED, 2), ONE(MPI_INTEGER4, FORTRAN, SIGNED, 4),
        ONE(MPI_INTEGER8, FORTRAN, SIGNED, 8), ONE(kind_integer, FORTRAN, SIGNED, 2),
        ONE(MPI_C_BOOL, LOGICAL, UNSIGNED, 1), ONE(MPI_CXX_BOOL, LOGICAL, UNSIGNED, 1),
        ONE(MPI_LOGICAL, LOGICAL, UNSIGNED, 4),
#ifdef MPI_LOGICAL8
        ONE(MPI_LOGICAL1, LOGICAL, UNSIGNED, 1), ONE(MPI_LOGICAL2, LOGICAL, UNSIGNED, 2),
        ONE(MPI_LOGICAL4, LOGICAL, UNSIGNED, 4), ONE(MPI_LOGICAL8, LOGICAL, UNSIGNED, 8),
#endif
        ONE(MPI_FLOAT, FLOATING, REAL, 4), ONE(MPI_DOUBLE, FLOATING, REAL, 8),
        ONE(MPI_LONG_DOUBLE, FLOATING, LONG_REAL, LONG),
        ONE(MPI_REAL, FLOATING, REAL, 4),  ONE(MPI_DOUBLE_PRECISION, FLOATING, REAL, 8),
        ONE(MPI_REAL4, FLOATING, REAL, 4), ONE(MPI_REAL8, FLOATING, REAL, 8), ONE(MPI_REAL16, FLOATING, REAL, 16),
        ONE(kind_double, FLOATING, REAL, 8),
        TWO(MPI_C_FLOAT_COMPLEX, COMPLEX, REAL, 4),   TWO(MPI_C_DOUBLE_COMPLEX, COMPLEX, REAL, 8),
        TWO(MPI_CXX_FLOAT_COMPLEX, COMPLEX, REAL, 4), TWO(MPI_CXX_DOUBLE_COMPLEX, COMPLEX, REAL, 8),
        TWO(MPI_C_LONG_DOUBLE_COMPLEX, COMPLEX, LONG_REAL, LONG),
        TWO(MPI_CXX_LONG_DOUBLE_COMPLEX, COMPLEX, LONG_REAL, LONG),
        TWO(MPI_COMPLEX, COMPLEX, REAL, 4),  TWO(MPI_DOUBLE_COMPLEX, COMPLEX, REAL, 8),
        TWO(MPI_COMPLEX8, COMPLEX, REAL, 4), TWO(MPI_COMPLEX16, COMPLEX, REAL, 8), TWO(MPI_COMPLEX32, COMPLEX, REAL, 16),
        TWO(kind_complex, COMPLEX, REAL, 4),
        WITH_INT(MPI_SHORT_INT, SIGNED, 2), WITH_INT(MPI_2INT, SIGNED, 4),     WITH_INT(MPI_LONG_INT, SIGNED, 8),
        WITH_INT(MPI_FLOAT_INT, REAL, 4),   WITH_INT(MPI_DOUBLE_INT, REAL, 8),
        WITH_INT(MPI_LONG_DOUBLE_INT, LONG_REAL, LONG),
        TWO(MPI_2INTEGER, PAIR, SIGNED, 4), TWO(MPI_2REAL, PAIR, REAL, 4), TWO(MPI_2DOUBLE_PRECISION, PAIR, REAL, 8),
    };
    /* clang-format on */
    uint64_t state = 0;
    for (const struct type *type = types; type < types + LMI_COUNT(types); type++)
        for (enum op op = SUM; op < OPS; op++)
            for (int count = 0; (type->ops >> op & 1) && count <= 130; count += count < 2 ? 1 : 1 + below(&state, 32))
                check_reduction(type, op, count, (size_t)below(&state, 8));
    const struct type long_pair = WITH_INT(MPI_DOUBLE_INT, REAL, 8);
    check_reduction(&long_pair, MAXLOC, 300000, 0);
}

struct pair {
    double value;
    int index, neighbour; /* where MPI_DOUBLE_INT has padding */
};

CASE(pairs_meet_other_descriptions)
{
    enum { COUNT = 50 };
    struct pair pairs[COUNT];
    struct __attribute__((packed)) {
        double value;
        int index;
    } tight[COUNT] = {{0}};
    MPI_Datatype loose, type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &loose);
    MPI_Type_create_resized(loose, 0, sizeof *tight, &type);
    MPI_Type_commit(&type);
    for (int i = 0; i < COUNT; i++)
        pairs[i] = (struct pair){world_rank ? 0 : i + 0.5, world_rank ? 0 : -i, world_rank};
    int last = world_size - 1;
    HANDLED(world_rank == last ? MPI_Bcast(tight, COUNT, type, 0, MPI_COMM_WORLD)
                               : MPI_Bcast(pairs, COUNT, MPI_DOUBLE_INT, 0, MPI_COMM_WORLD));
    for (int i = 0; i < COUNT; i++)
        pairs[i].value = pairs[i].index = 0;
    HANDLED(world_rank == last ? MPI_Bcast(tight, COUNT, type, last, MPI_COMM_WORLD)
                               : MPI_Bcast(pairs, COUNT, MPI_DOUBLE_INT, last, MPI_COMM_WORLD));
    for (int i = 0; world_rank != last && i < COUNT; i++)
        CHECK(pairs[i].value == i + 0.5 && pairs[i].index == -i && pairs[i].neighbour == world_rank);
    MPI_Type_free(&loose);
    MPI_Type_free(&type);
}

CASE(nan_and_signed_zero_follow_one_rule)
{
    for (int odd_one = 0; odd_one < world_size; odd_one++) {
        double mine[] = {world_rank == odd_one ? NAN : 1.0, world_rank == odd_one ? -0.0 : 0.0}, least[2], most[2];
        HANDLED(MPI_Allreduce(mine, least, 2, MPI_DOUBLE, MPI_MIN, MPI_COMM_WORLD));
        HANDLED(MPI_Allreduce(mine, most, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD));
        CHECK(isnan(least[0]) && isnan(most[0]) && signbit(least[1]) && !signbit(most[1]));
    }
}

CASE(sums_have_the_same_bits_whatever_the_delays)
{
    enum { COUNT = 3000 };
    static const double terms[] = {1e16, 1, -1e16};
    static double mine[COUNT], sums[COUNT], first[COUNT];
    uint64_t state = (uint64_t)world_rank << 32;
    for (int i = 0; i < COUNT; i++)
        mine[i] = terms[(world_rank + i) % 3];
    for (int round = 0; round < 40; round++) {
        int count = round < 20 ? 3 : COUNT;
        usleep((useconds_t)below(&state, 300));
        HANDLED(MPI_Allreduce(mine, sums, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD));
        if (round % 20 == 0) {
            memcpy(first, sums, sizeof sums);
            HANDLED(MPI_Bcast(first, count, MPI_DOUBLE, 0, MPI_COMM_WORLD));
        }
        CHECK(memcmp((char *)first, (char *)sums, (size_t)count * sizeof *sums) == 0);
    }
}

/* On two ranks, of a host whose .TRUE. is -1. */
CASE(fortran_logicals_keep_the_hosts_true)
{
    const MPI_Op ops[] = {MPI_LAND, MPI_LOR, MPI_LXOR};
    const int expected[][4] = {{0, 0, 0, -1}, {0, -1, -1, -1}, {0, -1, -1, 0}};
    for (size_t op = 0; op < LMI_COUNT(ops); op++)
        for (enum form form = BLOCKING; form <= POSTED; form++) {
            int own[4], results[4];
            MPI_Request request;
            for (int i = 0; i < 4; i++)
                own[i] = i >> world_rank & 1 ? -1 : 0;
            HANDLED(CALL_IN_FORM(form, &request, Allreduce, allreduce, , own, results, 4, MPI_LOGICAL, ops[op],
                                 MPI_COMM_WORLD));
            finish_call(form, &request);
            CHECK(memcmp(results, expected[op], sizeof results) == 0);
        }
}
