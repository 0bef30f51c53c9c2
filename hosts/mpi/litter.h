/* What a finished request leaves behind that only a program's thread may free, since it takes a call to the host or a
 * wait. */
#ifndef HOSTS_MPI_LITTER_H
#define HOSTS_MPI_LITTER_H

/* The first member of what is to be freed. */
struct dropin_litter {
    void (*dispose)(struct dropin_litter *litter);
    struct dropin_litter *next;
};

/* Any thread may call it. */
void dropin_litter_drop(struct dropin_litter *litter);

/* Disposes of all that has been dropped. */
void dropin_litter_collect(void);

#endif
