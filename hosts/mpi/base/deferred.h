/* The deferred free list: objects that only a program's thread may free, since that takes a call to the host or a
 * wait. */
#ifndef HOSTS_MPI_BASE_DEFERRED_H
#define HOSTS_MPI_BASE_DEFERRED_H

/* The first member of what is to be freed. */
struct dropin_deferred {
    void (*dispose)(struct dropin_deferred *deferred);
    struct dropin_deferred *next;
};

/* Any thread may call it. */
void dropin_defer_free(struct dropin_deferred *deferred);

/* Disposes of all that is on the list. */
void dropin_free_deferred(void);

#endif
