/* Threads of the drop-in's own. */
#ifndef HOSTS_MPI_BASE_THREAD_H
#define HOSTS_MPI_BASE_THREAD_H

#include <pthread.h>
#include <signal.h>

/* As pthread_create(), for a thread that takes none of the program's signals. */
static inline int dropin_thread_start(pthread_t *thread, void *(*body)(void *))
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, body, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

#endif
