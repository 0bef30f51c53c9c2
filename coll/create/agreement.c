#include "coll/create/agreement.h"

#include <stdlib.h>
#include <string.h>

static size_t words_for(int size)
{
    return ((size_t)size + 63) / 64;
}

static size_t set_len(const struct coll_agreement *agreement)
{
    return words_for(agreement->size) * sizeof(uint64_t);
}

static uint64_t *set_of(const struct coll_agreement *agreement, const struct coll_vote *vote, enum coll_set set)
{
    return (uint64_t *)vote->sets + set * words_for(agreement->size);
}

static bool has(const uint64_t *set, int rank)
{
    return set[rank / 64] >> rank % 64 & 1;
}

static void add(uint64_t *set, int rank)
{
    set[rank / 64] |= UINT64_C(1) << rank % 64;
}

/* True if that added anything. */
static bool add_all(const struct coll_agreement *agreement, uint64_t *set, const uint64_t *more)
{
    uint64_t added = 0;
    for (size_t i = 0; i < words_for(agreement->size); i++) {
        added |= more[i] & ~set[i];
        set[i] |= more[i];
    }
    return added != 0;
}

static bool is_same(const struct coll_agreement *agreement, const struct coll_vote *vote, enum coll_set set)
{
    return memcmp(set_of(agreement, vote, set), set_of(agreement, agreement->own, set), set_len(agreement)) == 0;
}

size_t coll_vote_len(int size)
{
    return sizeof(struct coll_vote) + COLL_SETS * words_for(size) * sizeof(uint64_t);
}

bool coll_is_in(const struct coll_agreement *agreement, enum coll_set set, int rank)
{
    return has(set_of(agreement, agreement->own, set), rank);
}

static void set_stage(struct coll_agreement *agreement, enum coll_stage_of_vote stage)
{
    agreement->own->stage = stage;
    agreement->version++;
    agreement->lacks_quorum = false;
}

static void begin_ballot(struct coll_agreement *agreement)
{
    memset(agreement->stages, COLL_SILENT, (size_t)agreement->size);
    memset(agreement->seen_dead, 0, set_len(agreement));
    agreement->is_unanimous = coll_is_in(agreement, COLL_MEMBERS, agreement->me);
    set_stage(agreement, COLL_REPORTED);
}

lmngr_status coll_agreement_open(struct coll_agreement *agreement, int size, int me)
{
    *agreement = (struct coll_agreement){.size = size,
                                         .me = me,
                                         .own = calloc(1, coll_vote_len(size)),
                                         .stages = malloc((size_t)size),
                                         .seen_dead = malloc(words_for(size) * sizeof(uint64_t))};
    if (!agreement->own || !agreement->stages || !agreement->seen_dead)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the votes of %d ranks; free some", size);
    begin_ballot(agreement);
    return LMNGR_OK;
}

void coll_agreement_close(struct coll_agreement *agreement)
{
    free(agreement->own);
    free(agreement->stages);
    free(agreement->seen_dead);
}

void coll_exclude(struct coll_agreement *agreement, int rank, bool is_seen_dead)
{
    bool is_new = !coll_is_in(agreement, COLL_EXCLUDED, rank);
    add(set_of(agreement, agreement->own, COLL_EXCLUDED), rank);
    if (agreement->own->stage == COLL_DECIDED)
        return;
    if (is_seen_dead && !coll_is_in(agreement, COLL_SEEN_DEAD, rank)) {
        add(set_of(agreement, agreement->own, COLL_SEEN_DEAD), rank);
        agreement->version++;
    }
    if (is_new)
        begin_ballot(agreement);
}

static void adopt(struct coll_agreement *agreement, const struct coll_vote *vote)
{
    memcpy(set_of(agreement, agreement->own, COLL_MEMBERS), set_of(agreement, vote, COLL_MEMBERS), set_len(agreement));
    set_stage(agreement, (enum coll_stage_of_vote)vote->stage);
}

void coll_take_vote(struct coll_agreement *agreement, int sender, const struct coll_vote *vote)
{
    struct coll_vote *own = agreement->own;
    if (vote->stage == COLL_DECIDED) {
        agreement->stages[sender] = COLL_DECIDED;
        if (own->stage != COLL_DECIDED)
            adopt(agreement, vote);
    }
    if (own->stage == COLL_DECIDED || coll_is_in(agreement, COLL_EXCLUDED, sender))
        return;
    if (has(set_of(agreement, vote, COLL_EXCLUDED), agreement->me)) {
        coll_exclude(agreement, sender, false);
        return;
    }
    if (add_all(agreement, set_of(agreement, own, COLL_EXCLUDED), set_of(agreement, vote, COLL_EXCLUDED)))
        begin_ballot(agreement);
    /* Otherwise the sender will join this ballot when it gets our vote. */
    if (!is_same(agreement, vote, COLL_EXCLUDED))
        return;
    agreement->stages[sender] = vote->stage == COLL_ACCEPTED ? COLL_ACCEPTED : COLL_REPORTED;
    add_all(agreement, agreement->seen_dead, set_of(agreement, vote, COLL_SEEN_DEAD));
    agreement->is_unanimous &= is_same(agreement, vote, COLL_MEMBERS);
    /* The sender has had all the reports. */
    if (vote->stage == COLL_ACCEPTED && own->stage == COLL_REPORTED)
        adopt(agreement, vote);
}

bool coll_awaits_vote(const struct coll_agreement *agreement, int rank)
{
    return rank != agreement->me && agreement->own->stage != COLL_DECIDED &&
           agreement->stages[rank] < agreement->own->stage && !coll_is_in(agreement, COLL_EXCLUDED, rank);
}

static bool has_all_votes(const struct coll_agreement *agreement)
{
    for (int rank = 0; rank < agreement->size; rank++)
        if (coll_awaits_vote(agreement, rank))
            return false;
    return true;
}

static bool is_quorum(const struct coll_agreement *agreement)
{
    int lead = 0, lowest = 0;
    for (int rank = 0; rank < agreement->size; rank++) {
        bool is_dead = has(agreement->seen_dead, rank) || coll_is_in(agreement, COLL_SEEN_DEAD, rank);
        int side = !coll_is_in(agreement, COLL_EXCLUDED, rank) ? 1 : is_dead ? 0 : -1;
        lead += side;
        lowest = lowest ? lowest : side;
    }
    return (lead ? lead : lowest) > 0;
}

static void accept_members(struct coll_agreement *agreement)
{
    uint64_t *members = set_of(agreement, agreement->own, COLL_MEMBERS);
    if (!agreement->is_unanimous) {
        memset(members, 0, set_len(agreement));
        for (int rank = 0; rank < agreement->size; rank++)
            if (!coll_is_in(agreement, COLL_EXCLUDED, rank))
                add(members, rank);
    }
    set_stage(agreement, COLL_ACCEPTED);
}

void coll_count_votes(struct coll_agreement *agreement)
{
    if (agreement->own->stage == COLL_REPORTED && has_all_votes(agreement)) {
        agreement->lacks_quorum = !is_quorum(agreement);
        if (!agreement->lacks_quorum)
            accept_members(agreement);
    }
    if (agreement->own->stage == COLL_ACCEPTED && has_all_votes(agreement))
        set_stage(agreement, COLL_DECIDED);
}
