#include "algorithms.h"

#include "job.h"
#include "trial.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_METHODS = 16 };

static struct {
    size_t count;
    char names[MOST_METHODS][32];
} * methods; /* by collective */

/* The library names a collective's algorithms when asked for one that it lacks. */
static void ask_for_names(struct rank *self)
{
    (void)self;
    for (size_t i = 0; i < COLLECTIVES; i++) {
        char text[512];
        snprintf(text, sizeof text, "%s:none", collective_names[i]);
        setenv("LMNGR_ALGORITHM", text, 1);
        lmcoll_team *team;
        const lmcoll_team_params params = {.struct_size = sizeof params, .size = 1};
        MUST_FAIL(lmcoll_team_create(&params, &team), LMNGR_ERR_ARG, "one of ");
        snprintf(text, sizeof text, "%s", strstr(lmngr_last_error(), "one of ") + strlen("one of "));
        for (char *name = strtok(text, ", "); name && methods[i].count < MOST_METHODS; name = strtok(NULL, ", "))
            snprintf(methods[i].names[methods[i].count++], sizeof *methods[i].names, "%s", name);
    }
}

/* In a process of its own, or the launcher would load the real machine's topology, and ranks would inherit it. */
size_t learn_algorithms(void)
{
    methods = job_share(COLLECTIVES * sizeof *methods);
    job_run(&(struct job){.ranks = 1}, ask_for_names);
    size_t most = 0;
    for (size_t i = 0; i < COLLECTIVES; i++)
        most = methods[i].count > most ? methods[i].count : most;
    return most;
}

void force_algorithms(size_t turn, uint64_t *seed)
{
    char text[1024];
    for (size_t i = 0, used = 0; i < COLLECTIVES; i++)
        used += (size_t)snprintf(text + used, sizeof text - used, "%s%s:%s", i ? "," : "", collective_names[i],
                                 methods[i].names[(seed ? draw(seed, SIZE_MAX) : turn) % methods[i].count]);
    setenv("LMNGR_ALGORITHM", text, 1);
}
