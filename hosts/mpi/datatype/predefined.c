#include "hosts/mpi/datatype/predefined.h"

#include "hosts/mpi/base/network.h"
#include "hosts/mpi/datatype/datatype.h"
#include <float.h>
#include <limits.h>

struct dropin_type dropin_types[DROPIN_TYPE_SLOTS];
struct dropin_op dropin_ops[DROPIN_OP_SLOTS];

enum {
    ARITHMETIC = 1 << LMCOLL_SUM | 1 << LMCOLL_PROD,
    ORDERED = ARITHMETIC | 1 << LMCOLL_MIN | 1 << LMCOLL_MAX,
    LOGICAL = 1 << LMCOLL_LAND | 1 << LMCOLL_LOR | 1 << LMCOLL_LXOR,
    BITWISE = 1 << LMCOLL_BAND | 1 << LMCOLL_BOR | 1 << LMCOLL_BXOR,
    LOCATING = 1 << LMCOLL_MINLOC | 1 << LMCOLL_MAXLOC
};

/* The native type follows from the family and the size, which for Fortran only the host knows. */
enum family {
    OPAQUE,
    BYTE,
    SIGNED,
    UNSIGNED,
    FORTRAN_INTEGER,
    BOOLEAN,
    FORTRAN_LOGICAL,
    REAL,
    LONG_REAL,
    COMPLEX,
    LONG_COMPLEX,
    INTEGER_AND_INT,
    REAL_AND_INT,
    TWO_REALS
};

static const struct {
    uint16_t ops;
    struct {
        uint16_t size, native;
    } members[4];
} families[] = {
    [OPAQUE] = {0},
    [BYTE] = {BITWISE, {{1, LMCOLL_BYTE}}},
    [SIGNED] = {ORDERED | LOGICAL | BITWISE,
                {{1, LMCOLL_INT8}, {2, LMCOLL_INT16}, {4, LMCOLL_INT32}, {8, LMCOLL_INT64}}},
    [UNSIGNED] = {ORDERED | LOGICAL | BITWISE,
                  {{1, LMCOLL_UINT8}, {2, LMCOLL_UINT16}, {4, LMCOLL_UINT32}, {8, LMCOLL_UINT64}}},
    [FORTRAN_INTEGER] = {ORDERED | BITWISE,
                         {{1, LMCOLL_INT8}, {2, LMCOLL_INT16}, {4, LMCOLL_INT32}, {8, LMCOLL_INT64}}},
    [BOOLEAN] = {LOGICAL, {{1, LMCOLL_UINT8}, {2, LMCOLL_UINT16}, {4, LMCOLL_UINT32}, {8, LMCOLL_UINT64}}},
    /* With no operations, since dropin_type_reduces_as() has to ask the host. */
    [FORTRAN_LOGICAL] = {0, {{1, LMCOLL_UINT8}, {2, LMCOLL_UINT16}, {4, LMCOLL_UINT32}, {8, LMCOLL_UINT64}}},
    [REAL] = {ORDERED, {{2, LMCOLL_FLOAT16}, {4, LMCOLL_FLOAT}, {8, LMCOLL_DOUBLE}, {16, LMCOLL_FLOAT128}}},
    [LONG_REAL] = {ORDERED, {{sizeof(long double), LMCOLL_LONG_DOUBLE}}},
    [COMPLEX] = {ARITHMETIC, {{8, LMCOLL_COMPLEX_FLOAT}, {16, LMCOLL_COMPLEX_DOUBLE}, {32, LMCOLL_COMPLEX_FLOAT128}}},
    [LONG_COMPLEX] = {ARITHMETIC, {{2 * sizeof(long double), LMCOLL_COMPLEX_LONG_DOUBLE}}},
    [INTEGER_AND_INT] = {LOCATING, {{6, LMCOLL_INT16_INT32}, {8, LMCOLL_INT32_INT32}, {12, LMCOLL_INT64_INT32}}},
    [REAL_AND_INT] = {LOCATING, {{8, LMCOLL_FLOAT_INT32}, {12, LMCOLL_DOUBLE_INT32}, {20, LMCOLL_LONG_DOUBLE_INT32}}},
    [TWO_REALS] = {LOCATING, {{8, LMCOLL_FLOAT_FLOAT}, {16, LMCOLL_DOUBLE_DOUBLE}}},
};

struct named_type {
    MPI_Datatype handle;
    enum family family;
};

/* clang-format off */
static const struct named_type named_types[] = {
    /* The most used come first, and so get the first slot that a lookup tries. */
    {MPI_DOUBLE, REAL}, {MPI_FLOAT, REAL}, {MPI_INT, SIGNED}, {MPI_LONG, SIGNED}, {MPI_BYTE, BYTE},
    /* The standard does not reduce MPI_CHAR, but every host does. */
    {MPI_CHAR, CHAR_MIN < 0 ? SIGNED : UNSIGNED},
    {MPI_DOUBLE_PRECISION, REAL}, {MPI_REAL, REAL}, {MPI_INTEGER, FORTRAN_INTEGER},
    {MPI_SIGNED_CHAR, SIGNED}, {MPI_SHORT, SIGNED}, {MPI_LONG_LONG_INT, SIGNED},
    {MPI_INT8_T, SIGNED}, {MPI_INT16_T, SIGNED}, {MPI_INT32_T, SIGNED}, {MPI_INT64_T, SIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED}, {MPI_UNSIGNED_SHORT, UNSIGNED}, {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED}, {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UINT8_T, UNSIGNED}, {MPI_UINT16_T, UNSIGNED}, {MPI_UINT32_T, UNSIGNED}, {MPI_UINT64_T, UNSIGNED},
    {MPI_AINT, FORTRAN_INTEGER}, {MPI_OFFSET, FORTRAN_INTEGER}, {MPI_COUNT, FORTRAN_INTEGER},
    {MPI_C_BOOL, BOOLEAN}, {MPI_CXX_BOOL, BOOLEAN}, {MPI_LOGICAL, FORTRAN_LOGICAL},
    {MPI_LONG_DOUBLE, LONG_REAL},
    {MPI_C_COMPLEX, COMPLEX}, {MPI_C_FLOAT_COMPLEX, COMPLEX}, {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    {MPI_CXX_FLOAT_COMPLEX, COMPLEX}, {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
    {MPI_COMPLEX, COMPLEX}, {MPI_DOUBLE_COMPLEX, COMPLEX},
    {MPI_C_LONG_DOUBLE_COMPLEX, LONG_COMPLEX}, {MPI_CXX_LONG_DOUBLE_COMPLEX, LONG_COMPLEX},
    {MPI_SHORT_INT, INTEGER_AND_INT}, {MPI_2INT, INTEGER_AND_INT}, {MPI_LONG_INT, INTEGER_AND_INT},
    {MPI_2INTEGER, INTEGER_AND_INT},
    {MPI_FLOAT_INT, REAL_AND_INT}, {MPI_DOUBLE_INT, REAL_AND_INT}, {MPI_LONG_DOUBLE_INT, REAL_AND_INT},
    {MPI_2REAL, TWO_REALS}, {MPI_2DOUBLE_PRECISION, TWO_REALS},
    {MPI_PACKED, OPAQUE}, {MPI_WCHAR, OPAQUE}, {MPI_CHARACTER, OPAQUE},
#ifdef MPI_INTEGER8
    {MPI_INTEGER1, FORTRAN_INTEGER}, {MPI_INTEGER2, FORTRAN_INTEGER}, {MPI_INTEGER4, FORTRAN_INTEGER},
    {MPI_INTEGER8, FORTRAN_INTEGER},
#endif
#ifdef MPI_LOGICAL8
    {MPI_LOGICAL1, FORTRAN_LOGICAL}, {MPI_LOGICAL2, FORTRAN_LOGICAL}, {MPI_LOGICAL4, FORTRAN_LOGICAL},
    {MPI_LOGICAL8, FORTRAN_LOGICAL},
#endif
#ifdef MPI_REAL8
    {MPI_REAL4, REAL}, {MPI_REAL8, REAL}, {MPI_COMPLEX8, COMPLEX}, {MPI_COMPLEX16, COMPLEX},
#endif
#ifdef MPI_REAL16
    {MPI_REAL16, REAL},
#endif
#ifdef MPI_COMPLEX32
    {MPI_COMPLEX32, COMPLEX},
#endif
#ifdef MPIX_C_FLOAT16
    {MPIX_C_FLOAT16, REAL},
#endif
};

static const MPI_Op named_ops[] = {
    [LMCOLL_SUM] = MPI_SUM,   [LMCOLL_PROD] = MPI_PROD,     [LMCOLL_MIN] = MPI_MIN,   [LMCOLL_MAX] = MPI_MAX,
    [LMCOLL_LAND] = MPI_LAND, [LMCOLL_LOR] = MPI_LOR,       [LMCOLL_LXOR] = MPI_LXOR, [LMCOLL_BAND] = MPI_BAND,
    [LMCOLL_BOR] = MPI_BOR,   [LMCOLL_BXOR] = MPI_BXOR,     [LMCOLL_MINLOC] = MPI_MINLOC,
    [LMCOLL_MAXLOC] = MPI_MAXLOC,
};
/* clang-format on */

static struct dropin_type describe(MPI_Datatype handle, enum family family)
{
    int size;
    MPI_Aint lower_bound, extent;
    if (PMPI_Type_size(handle, &size) != MPI_SUCCESS || size <= 0 ||
        PMPI_Type_get_extent(handle, &lower_bound, &extent) != MPI_SUCCESS)
        return (struct dropin_type){0};
    struct dropin_type type = {.handle = handle, .flat_size = extent == size ? (uint32_t)size : 0};
    for (size_t i = 0; i < LMI_COUNT(families[family].members); i++)
        if (families[family].members[i].size == size) {
            type.ops = families[family].ops;
            type.native = families[family].members[i].native;
        }
    return type;
}

/* A host that was built without Fortran or C++ may still name their types, and calls any question about them an error.
 * This question takes the error to the private communicator. The program's handlers are not to be borrowed: MPICH
 * treats one that was set back to MPI_ERRORS_ARE_FATAL unlike one that nobody has chosen. */
static bool host_has_type(MPI_Datatype handle)
{
    int size;
    return handle != MPI_DATATYPE_NULL && PMPI_Pack_size(1, handle, dropin_network_comm(), &size) == MPI_SUCCESS;
}

void dropin_predefined_start(void)
{
    for (const struct named_type *type = named_types; type < named_types + LMI_COUNT(named_types); type++)
        if (host_has_type(type->handle))
            *dropin_type_find(type->handle) = describe(type->handle, type->family);
    for (unsigned op = 0; op < LMI_COUNT(named_ops); op++)
        *dropin_op_find(named_ops[op]) = (struct dropin_op){named_ops[op], 1U << op, (lmcoll_op)op};
}

/* How a type from MPI_Type_create_f90_integer, _real or _complex reduces; for any other, `ops` is 0. */
static struct dropin_type describe_fortran_kind(MPI_Datatype handle)
{
    int combiner = dropin_type_combiner(handle);
    if (combiner == MPI_COMBINER_F90_INTEGER)
        return describe(handle, FORTRAN_INTEGER);
    if (combiner != MPI_COMBINER_F90_REAL && combiner != MPI_COMBINER_F90_COMPLEX)
        return (struct dropin_type){0};
    int precision_and_range[2];
    MPI_Aint no_address;
    MPI_Datatype no_type;
    PMPI_Type_get_contents(handle, 2, 0, 0, precision_and_range, &no_address, &no_type);
    /* Fortran takes the kind of least precision that will do, and long double is as large as binary128. */
    bool real = combiner == MPI_COMBINER_F90_REAL;
    struct dropin_type extended = describe(handle, real ? LONG_REAL : LONG_COMPLEX);
    return extended.ops && precision_and_range[0] <= LDBL_DIG ? extended : describe(handle, real ? REAL : COMPLEX);
}

static bool is_fortran_logical(const struct dropin_type *type)
{
    return type->native && !type->ops;
}

struct dropin_type dropin_type_reduces_as(MPI_Datatype handle)
{
    struct dropin_type type = *dropin_type_find(handle);
    if (is_fortran_logical(&type))
        type.ops = LOGICAL;
    return type.handle ? type : describe_fortran_kind(handle);
}

/* It is asked each time, because MPICH learns the value only when Fortran first calls it. */
static bool host_writes_true_as_one(void)
{
    uint64_t operand = UINT64_MAX, result = 0;
    if (!dropin_type_find(MPI_LOGICAL)->handle)
        return true;
    PMPI_Reduce_local(&operand, &result, 1, MPI_LOGICAL, MPI_LOR);
    return result == 1;
}

lmcoll_op dropin_op_for_type(const struct dropin_op *op, MPI_Datatype type)
{
    if (!is_fortran_logical(dropin_type_find(type)) || host_writes_true_as_one())
        return op->native;
    return op->native == LMCOLL_LAND ? LMCOLL_BAND : op->native == LMCOLL_LOR ? LMCOLL_BOR : LMCOLL_BXOR;
}
