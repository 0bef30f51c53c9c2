/* What ranks send each other. A packet is one tagged message: a header and then a body. Packets may arrive in any
 * order. Their tag is the receiver's random key, so a stray one from another job matches no receive. */
#ifndef BCOL_OFI_WIRE_H
#define BCOL_OFI_WIRE_H

#include "bcol/ofi/lifeline.h"
#include <lmngr/bcol.h>

enum { OFI_NAME_BYTES = 96, OFI_PROVIDER_BYTES = 32 };

struct ofi_address {
    _Alignas(8) char name[OFI_NAME_BYTES]; /* libfabric's */
    char provider[OFI_PROVIDER_BYTES];
    uint32_t format, key;
    union ofi_ip_address lifeline;
};

enum ofi_kind {
    OFI_DATA,   /* a fragment of a message */
    OFI_CREDIT, /* lets a link's sender go on */
    OFI_HELLO,  /* asks for an OFI_STATUS; its body is the sender's address, which the receiver may not have yet */
    OFI_PROBE,  /* asks for an OFI_STATUS */
    OFI_STATUS, /* its body is a struct ofi_status */
    OFI_FAILURE /* its body is an lmcoll_failure */
};

/* Stands for the port in packets that concern the whole endpoint. */
#define OFI_NO_MEMBER (-1)

/* Ranks count their OFI_DATA and OFI_FAILURE packets, to know when all have arrived. */
struct ofi_header {
    uint32_t kind;
    int32_t rank;      /* the sender's */
    uint32_t received; /* the counted packets that the sender has had from the receiver */
    uint32_t to_port, from_port;
    int32_t to_member, from_member;
    uint32_t sequence, signature; /* of OFI_DATA */
    uint32_t unused;
    uint64_t amount; /* of OFI_DATA, the whole message's length; of OFI_CREDIT, the link's new limit */
};

_Static_assert(sizeof(struct ofi_header) % 16 == 0, "operands are reduced where they land");

enum ofi_port_state { OFI_PORT_OPEN, OFI_PORT_FAILED, OFI_PORT_CLOSED };

struct ofi_status {
    uint32_t sent; /* counted packets, to the rank that asked */
    uint32_t port_state;
    lmcoll_failure failure;
    uint64_t call;
};

#endif
