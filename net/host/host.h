/* The driver for the host's own send and receive, which users know as p2p.
 *
 * Its streams never break and need no proof. Only the program's threads may poll it, and poll() drops the agent's lock
 * while it calls the host. */
#ifndef NET_HOST_H
#define NET_HOST_H

#include "net/driver/driver.h"

extern const struct net_driver net_host;

#endif
