/* Subteams that meet through their parent. All of the parent's ranks go through the same rounds, each of which carries
 * one allgather for every subteam that still needs one. */
#include "lmngr/core/error.h"
#include <lmngr/pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct choice {
    int color, key, rank;
};

struct split {
    lmcoll_team *parent;
    int rank, size;
    int *members, member_count;
    lmngr_status failure; /* of the parent, which ends the rounds */
    char reason[LMI_ERROR_BYTES];
};

/* Gives the greatest value, or an error on all ranks if any lacks memory. */
static lmngr_status agree(const struct split *split, bool has_memory, uint64_t *value)
{
    uint64_t values[] = {*value, has_memory ? 0 : (uint64_t)split->rank + 1};
    lmngr_status status = lmcoll_allreduce(split->parent, LMCOLL_IN_PLACE, values, 2, LMCOLL_UINT64, LMCOLL_MAX);
    *value = values[0];
    if (status == LMNGR_OK && values[1])
        return LMI_FAIL(LMNGR_ERR_NOMEM, "rank %d has no memory to split a team; free some", (int)values[1] - 1);
    return status;
}

static lmngr_status gather_records(const struct split *split, const void *send, char *recv, size_t len, size_t longest)
{
    char *records = calloc((size_t)split->size, longest);
    lmngr_status status = agree(split, records != NULL, &(uint64_t){0});
    if (status == LMNGR_OK && records) {
        if (len > 0)
            memcpy(records + (size_t)split->rank * longest, send, len);
        status = lmcoll_allgather(split->parent, LMCOLL_IN_PLACE, records, longest);
        for (int i = 0; i < split->member_count && len > 0; i++)
            memcpy(recv + (size_t)i * len, records + (size_t)split->members[i] * longest, len);
    }
    free(records);
    return status;
}

/* Returns false once no subteam needs more. */
static bool run_round(struct split *split, const void *send, void *recv, size_t len)
{
    uint64_t longest = len;
    lmngr_status status = agree(split, true, &longest);
    if (status == LMNGR_OK && longest > 0)
        status = gather_records(split, send, recv, len, longest);
    if (status != LMNGR_OK) {
        split->failure = status;
        snprintf(split->reason, sizeof split->reason, "%s", lmngr_last_error());
    }
    return status == LMNGR_OK && longest > 0;
}

static lmngr_status allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct split *split = arg;
    (void)request;
    if (len > 0 && split->failure == LMNGR_OK)
        run_round(split, send, recv, len);
    return split->failure;
}

static int by_key(const void *left, const void *right)
{
    const struct choice *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static lmngr_status list_members(struct split *split, struct choice own, struct choice *choices)
{
    lmngr_status status = lmcoll_allgather(split->parent, &own, choices, sizeof own);
    if (status != LMNGR_OK)
        return status;
    qsort(choices, (size_t)split->size, sizeof *choices, by_key);
    for (const struct choice *choice = choices; choice < choices + split->size; choice++) {
        if (choice->color < LMCOLL_NO_COLOR)
            return LMI_FAIL(LMNGR_ERR_ARG,
                            "rank %d gave lmcoll_team_split a bad color or no place for the team; a color is from 0 "
                            "up, or LMCOLL_NO_COLOR",
                            choice->rank);
        if (choice->color == own.color && own.color != LMCOLL_NO_COLOR)
            split->members[split->member_count++] = choice->rank;
    }
    return LMNGR_OK;
}

static lmngr_status create(struct split *split, lmcoll_team **created)
{
    const lmcoll_bootstrap bootstrap = {sizeof bootstrap, split, allgather, NULL};
    lmcoll_team *team = NULL;
    lmngr_status status = LMNGR_OK;
    if (split->member_count > 0)
        status = lmcoll_team_create_subset(split->parent, split->members, split->member_count, &bootstrap, &team);
    if (status != LMNGR_OK && split->failure == LMNGR_OK)
        snprintf(split->reason, sizeof split->reason, "%s", lmngr_last_error());
    while (split->failure == LMNGR_OK && run_round(split, NULL, NULL, 0))
        continue;
    if (split->failure != LMNGR_OK)
        status = split->failure;
    if (status == LMNGR_OK) {
        *created = team;
        return LMNGR_OK;
    }
    if (team)
        lmcoll_team_destroy(team);
    return LMI_FAIL(status, "%s", split->reason);
}

lmngr_status lmcoll_team_split(lmcoll_team *parent, int color, int key, lmcoll_team **team)
{
    if (!parent)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to split is NULL");
    lmcoll_team_info info = {.struct_size = sizeof info};
    lmngr_status status = lmcoll_team_query(parent, &info);
    if (status != LMNGR_OK)
        return status;
    struct split split = {.parent = parent, .rank = info.rank, .size = info.size};
    struct choice *choices = malloc((size_t)info.size * sizeof *choices);
    split.members = malloc((size_t)info.size * sizeof *split.members);
    status = agree(&split, choices && split.members, &(uint64_t){0});
    if (status == LMNGR_OK && choices && split.members)
        status = list_members(&split, (struct choice){team ? color : LMCOLL_NO_COLOR - 1, key, info.rank}, choices);
    if (status == LMNGR_OK && team)
        status = create(&split, team);
    free(choices);
    free(split.members);
    return status;
}
