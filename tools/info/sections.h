/* The parts of lmngr-info's report. */
#ifndef INFO_SECTIONS_H
#define INFO_SECTIONS_H

#include <lmngr/status.h>

lmngr_status report_numa_nodes(void);
lmngr_status report_devices(void);
void report_limits(void);
void report_features(void);

#endif
