/* How a failed team's survivors agree on who they are. This is the logic alone: the caller carries the votes, and says
 * which ranks it has given up. tests/model checks it.
 *
 * A rank's set of excluded ranks only grows, and spreads with its votes. Each such set is a ballot, with two steps:
 *
 *   reported   A rank votes with the members that it last accepted, if any. Once all the ballot's ranks have, and they
 *              are a quorum, it accepts: those members if all reported the same, and otherwise the ballot's ranks.
 *   accepted   Once all the ballot's ranks have accepted, the members are decided. A rank passes that on as it leaves.
 *
 * The ballot's ranks are a quorum if they outnumber the excluded ranks that could be voting elsewhere. In a tie the
 * side with the lowest rank wins. An excluded rank cannot be voting elsewhere if one of the ballot's ranks has seen it
 * die without ever having been excluded by it.
 *
 * So two quorums always share a rank, and one ballot contains the other. Once a ballot has decided, all ranks of any
 * later one report its members, and keep them. */
#ifndef COLL_AGREEMENT_H
#define COLL_AGREEMENT_H

#include "lmngr/core/error.h"

enum coll_stage_of_vote { COLL_SILENT, COLL_REPORTED, COLL_ACCEPTED, COLL_DECIDED };

/* A vote has these sets of ranks. */
enum coll_set {
    COLL_EXCLUDED,
    COLL_SEEN_DEAD, /* by the voter, whom they had not excluded */
    COLL_MEMBERS,   /* as last accepted; empty until then */
    COLL_SETS
};

/* Plain bytes, to be sent. */
struct coll_vote {
    uint64_t stage;
    uint64_t sets[];
};

struct coll_agreement {
    int size, me;
    struct coll_vote *own;
    uint64_t version; /* grows whenever `own` changes */

    /* What the others have said in this ballot. */
    uint8_t *stages; /* by rank */
    uint64_t *seen_dead;
    bool is_unanimous; /* all have reported this rank's members */
    bool lacks_quorum; /* though all have reported */
};

size_t coll_vote_len(int size);

/* Close it even after a failure. */
lmngr_status coll_agreement_open(struct coll_agreement *agreement, int size, int me);
void coll_agreement_close(struct coll_agreement *agreement);

bool coll_is_in(const struct coll_agreement *agreement, enum coll_set set, int rank);

/* Gives up another rank. `is_seen_dead` needs proof of its death, and that it never excluded this rank. Before any vote
 * leaves, the caller must tell each excluded rank that could see this one die. */
void coll_exclude(struct coll_agreement *agreement, int rank, bool is_seen_dead);

/* Takes the sender's latest vote. Earlier ones may have been left out. */
void coll_take_vote(struct coll_agreement *agreement, int sender, const struct coll_vote *vote);

/* Goes as far as the votes so far allow. */
void coll_count_votes(struct coll_agreement *agreement);

/* Whether this rank needs a vote from another to get on. */
bool coll_awaits_vote(const struct coll_agreement *agreement, int rank);

#endif
