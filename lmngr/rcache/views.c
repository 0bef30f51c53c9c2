/* The life of views, under the cache's lock.
 *
 * A view is an entry with no registrations: it holds another entry, its base, which may be one that could not be
 * cached. It is trusted while a stable hold has one of its stable tickets, or while it lies in a view that is trusted,
 * its parent. Of its stable tickets one that is held does not linger, so the last of them comes here. */
#include "lmngr/rcache/cache.h"

/* Beyond this many, a view goes with its last stable hold even inside another. */
enum { MOST_LINGERING_VIEWS = 65536 };

static bool is_stable_ticket(const lmngr_reg *ticket)
{
    return ticket->traits & TRAIT_STABLE;
}

/* Leaves one held stable ticket that does not linger. Hits stop meanwhile, or one could take a ticket just found idle.
 */
static lmngr_reg *find_anchor(const struct view *view)
{
    EACH_TICKET (ticket, &view->entry)
        if (is_stable_ticket(ticket) &&
            (atomic_fetch_and(&ticket->state, ~(TICKET_LINGERS | TICKET_USABLE)) & TICKET_HOLDS))
            return ticket;
    return NULL;
}

void lmi_view_review(lmngr_rcache *cache, struct view *view)
{
    if (view->entry.stage != READY)
        return;
    const lmngr_reg *anchor = NULL;
    if ((!view->parent || cache->views > MOST_LINGERING_VIEWS) && !(anchor = find_anchor(view))) {
        lmi_entry_retire(cache, &view->entry);
        return;
    }
    EACH_TICKET (ticket, &view->entry)
        atomic_fetch_or(&ticket->state, TICKET_USABLE | (ticket == anchor ? 0 : TICKET_LINGERS));
}

void lmi_view_retired(lmngr_rcache *cache, struct view *view)
{
    cache->views--;
    if (view->parent)
        LIST_REMOVE(view, sibling);
    for (struct view *child; (child = LIST_FIRST(&view->children));) {
        LIST_REMOVE(child, sibling);
        child->parent = NULL;
        lmi_view_review(cache, child);
    }
}

void lmi_views_retire_over(lmngr_rcache *cache, const struct entry *base)
{
    LMI_EACH_OVERLAP (place, &cache->index, base->place.start, base->place.end) {
        struct view *view = view_of(LMI_CONTAINER(place, struct entry, place));
        if (view && view->base->entry == base)
            lmi_entry_retire(cache, &view->entry);
    }
}
