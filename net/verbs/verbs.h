/* The driver for InfiniBand and RoCE. */
#ifndef NET_VERBS_H
#define NET_VERBS_H

#include "net/driver/driver.h"

extern const struct net_driver net_verbs;

#endif
