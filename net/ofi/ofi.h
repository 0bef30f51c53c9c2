/* The driver for libfabric. */
#ifndef NET_OFI_H
#define NET_OFI_H

#include "net/driver/driver.h"

extern const struct net_driver net_ofi;

#endif
