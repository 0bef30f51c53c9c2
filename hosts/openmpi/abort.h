/* The report at MPI_Abort. */
#ifndef HOSTS_OPENMPI_ABORT_H
#define HOSTS_OPENMPI_ABORT_H

/* From now on, MPI_Abort first gives this rank's report. */
void component_watch_for_abort(void);

#endif
