/* Tells a dead peer from a stopped one. Providers retry a send to either for ever, and a receiver hears of neither.
 * So each rank listens on a TCP port, and whoever waits long for it holds a connection there that carries nothing.
 * The peer's kernel keeps that open for as long as the process lives. */
#ifndef BCOL_OFI_LIFELINE_H
#define BCOL_OFI_LIFELINE_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A node that answers nothing for so long counts as dead. */
enum { OFI_SILENCE_S = 30 };

union ofi_ip_address {
    struct sockaddr any; /* AF_UNSPEC if the rank does not listen */
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct ofi_listener;

/* Listens on a free port of the address, and fills in *bound. Returns NULL if it cannot. */
struct ofi_listener *bcol_ofi_listener_open(const struct sockaddr_storage *address, union ofi_ip_address *bound);
void bcol_ofi_listener_accept(struct ofi_listener *listener);
void bcol_ofi_listener_close(struct ofi_listener *listener);

/* It starts zeroed. */
struct ofi_lifeline {
    bool is_open, is_connected;
    int fd;
    uint64_t connecting_since_ns;
};

enum ofi_life { OFI_LIFE_UNKNOWN, OFI_LIFE_ALIVE, OFI_LIFE_ENDED, OFI_LIFE_SILENT };

/* Connects at the first call. It never waits. */
enum ofi_life bcol_ofi_lifeline_check(struct ofi_lifeline *lifeline, const union ofi_ip_address *peer, uint64_t now_ns);
void bcol_ofi_lifeline_close(struct ofi_lifeline *lifeline);

#endif
