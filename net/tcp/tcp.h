/* The driver for plain TCP sockets. */
#ifndef NET_TCP_H
#define NET_TCP_H

#include "net/driver/driver.h"

extern const struct net_driver net_tcp;

#endif
