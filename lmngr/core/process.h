/* Facts about this process, and the library's own threads. */
#ifndef LMI_PROCESS_H
#define LMI_PROCESS_H

#include "lmngr/core/base.h"
#include <pthread.h>

LMI_SHARED size_t lmi_page_size(void);

/* Differs between a process and its forked child. */
LMI_SHARED unsigned lmi_fork_count(void);

/* Reads a short file, such as one in /sys, without its last newline. False if it cannot be read or is empty. */
LMI_SHARED bool lmi_read_text(const char *path, char *text, size_t capacity);

/* Needs /proc, but no free descriptor. */
bool lmi_in_first_user_namespace(bool if_unknown);

/* pthread_create() with every signal blocked, so that the application's handlers never run on our threads. */
LMI_SHARED int lmi_start_thread(pthread_t *thread, void *(*run)(void *), void *arg);

#endif
