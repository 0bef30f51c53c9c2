/* A long mix, in which ranks are stopped and resumed and nothing may grow. */
#ifndef HARNESS_SOAK_H
#define HARNESS_SOAK_H

#include "mix.h"

/* A job's watch. */
void soak_interrupt(const struct job *job, const pid_t *pids);

/* Lasts for at least so many rounds and so many seconds. */
void soak_run(struct mix *mix, size_t rounds, size_t seconds);

#endif
