/* Makes and frees what a first team and its subteams share, and frees teams. */
#ifndef COLL_CREATE_CONTEXT_H
#define COLL_CREATE_CONTEXT_H

#include "coll/team/team.h"

/* NULL if memory has run out. The caller holds it once. */
struct coll_context *coll_context_create(void);

/* All that a rank can do before it has heard from the others. */
lmngr_status coll_context_prepare(struct coll_context *context, const lmcoll_team_params *params);

/* The last holder waits until peers have taken what this rank sent, for at most `timeout_ms` unless that is 0. */
void coll_context_drop(struct coll_context *context, size_t timeout_ms);

/* For a team that no other thread can touch. It drops the context. */
void coll_team_free(lmcoll_team *team);

/* Adds a line to the notes: what is lost, and the last error. */
void coll_note_loss(struct coll_context *context, const char *what);

#endif
