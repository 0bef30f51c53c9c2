#include "hosts/mpi/forward/rules.h"

#include "hosts/mpi/base/host.h"
#include "lmngr/core/options.h"
#include <stdio.h>
#include <stdlib.h>

struct dropin_rules dropin_rules;

struct setting {
    uint64_t digest;
    char text[120];
};

/* Gives every rank the failure of the first that has one. */
static lmngr_status share_failure(lmngr_status status, MPI_Comm world)
{
    int rank, size, first;
    PMPI_Comm_rank(world, &rank);
    PMPI_Comm_size(world, &size);
    int mine = status == LMNGR_OK ? size : rank;
    if (DROPIN_HOST(Allreduce)(&mine, &first, 1, MPI_INT, MPI_MIN, world) != MPI_SUCCESS)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "the host's MPI_Allreduce failed");
    if (first == size)
        return LMNGR_OK;
    char message[LMI_ERROR_BYTES];
    snprintf(message, sizeof message, "%s", lmngr_last_error());
    DROPIN_HOST(Bcast)(message, sizeof message, MPI_BYTE, first, world);
    if (first == 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "%s", message);
    return LMI_FAIL(LMNGR_ERR_ARG, "on rank %d, %s", first, message);
}

lmngr_status dropin_rules_start(MPI_Comm world)
{
    const char *text = lmi_option_text(LMI_OPT_FORWARD);
    size_t reproducible = 0;
    lmi_option(LMI_OPT_REPRODUCIBLE, &reproducible);
    struct dropin_rules rules = {0};
    lmngr_status status = dropin_rules_parse(text, reproducible, &rules);

    struct setting own = {.digest = dropin_rules_digest(&rules)};
    snprintf(own.text, sizeof own.text, "\"%.80s\"%s", text,
             reproducible && rules.count > 0 ? " under LMNGR_REPRODUCIBLE" : "");
    struct setting first = own;
    DROPIN_HOST(Bcast)(&first, sizeof first, MPI_BYTE, 0, world);
    if (status == LMNGR_OK && own.digest != first.digest)
        status = LMI_FAIL(LMNGR_ERR_MISMATCH,
                          "LMNGR_FORWARD is %s, which differs from rank 0's %s; give all ranks the same, as with "
                          "mpirun -x LMNGR_FORWARD",
                          own.text, first.text);

    if ((status = share_failure(status, world)) != LMNGR_OK) {
        free(rules.list);
        rules = (struct dropin_rules){.forwarding = DROPIN_FORWARD_ALL};
    }
    dropin_rules = rules;
    return status;
}

bool dropin_rules_match(int function, size_t bytes, int nodes)
{
    return dropin_rules_include(&dropin_rules, function, bytes, (size_t)nodes);
}
