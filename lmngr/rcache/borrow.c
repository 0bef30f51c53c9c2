/* Entries made of the registrations that pools and allocators lend. */
#include "lmngr/rcache/job.h"
#include "lmngr/rcache/releases.h"

static struct lmi_share *find_loan(const struct job *job, uint32_t slot)
{
    return lmi_share_find(job->ncs[slot], job->request.start, job->request.end, job->request.access);
}

/* An exact get must not hand out a key to the whole region, so it borrows nothing. */
bool lmi_job_borrow(struct job *job)
{
    if (job->request.flags & LMNGR_GET_EXACT)
        return false;
    job->loans_seen = job->cache->seen;
    EACH_SLOT (slot, job->request.contexts) {
        if (!(job->loans[slot] = find_loan(job, slot)))
            continue;
        job->lent |= UINT32_C(1) << slot;
        job->memory = job->loans[slot]->region;
        job->guard = BY_LENDER;
        job->verdict = LMI_WATCHED;
    }
    return job->lent && job->lent == job->request.contexts;
}

bool lmi_job_loans_stand(const struct job *job)
{
    for (uint64_t at = job->loans_seen; job->lent && at < job->cache->seen; at += 2) {
        struct lmi_release release;
        if (!lmi_releases_read(at, &release))
            return false;
        EACH_SLOT (slot, job->lent) {
            uintptr_t start = (uintptr_t)job->loans[slot]->region.addr;
            if (release.start < start + job->loans[slot]->region.len && start < release.end)
                return false;
        }
    }
    return true;
}

/* If nothing is to be registered, the entry takes in all that the loans share, and so serves their other blocks. */
void lmi_job_fit_loans(const struct job *job, struct entry *entry)
{
    entry->wider = true;
    if (job->lent == job->request.contexts) {
        entry->place = (struct lmi_range){.end = UINTPTR_MAX};
        entry->access = LMI_KNOWN_ACCESS;
    }
    EACH_SLOT (slot, job->lent) {
        const lmngr_region *region = &job->loans[slot]->region;
        entry->place.start = lmi_max(entry->place.start, (uintptr_t)region->addr);
        entry->place.end = lmi_min(entry->place.end, (uintptr_t)region->addr + region->len);
        entry->access &= region->access;
    }
}

lmngr_status lmi_job_pin_loans(struct job *job, size_t len, struct pin **pins)
{
    EACH_SLOT (slot, job->lent) {
        struct pin *pin = lmi_pin_new(job->ncs[slot], len, len);
        if (!pin)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an entry");
        pin->origin = BORROWED;
        pin->shares[pin->segments++] = job->loans[slot];
        pin->next = *pins;
        *pins = pin;
        job->loans[slot] = NULL;
    }
    return LMNGR_OK;
}

void lmi_job_return_loans(struct job *job)
{
    EACH_SLOT (slot, job->lent)
        if (job->loans[slot])
            lmi_share_drop(job->loans[slot]);
    job->lent = 0;
}
