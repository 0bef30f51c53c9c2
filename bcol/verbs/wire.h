/* Everything that crosses the network. Fields are in the host's byte order; VERBS_LAYOUT shows any difference. */
#ifndef BCOL_VERBS_WIRE_H
#define BCOL_VERBS_WIRE_H

#include "bcol/modules.h"
#include "bcol/verbs/choose.h"

enum { VERBS_LAYOUT = 0x4c01 };

/* A queue pair, and the way to its port. */
struct verbs_route {
    uint8_t gid[16];
    uint32_t qp_number;
    uint16_t lid;
    uint8_t mtu;   /* enum ibv_mtu */
    uint8_t reads; /* RDMA reads that it answers at once */
};

/* What every rank learns of every other. */
struct verbs_address {
    struct verbs_route datagrams;
    uint32_t token; /* random; a datagram must quote its sender's and its recipient's */
    uint16_t layout;
    uint16_t ethernet;
};

/* ---- Datagrams, which may be lost or repeated ---- */

enum verbs_datagram_kind {
    VERBS_GREETING = 1, /* the sender's queue pairs for the recipient */
    VERBS_TEAM_FAILED,
    VERBS_FATE,    /* what became of a rank */
    VERBS_INQUIRY, /* asks a rank's neighbour for its fate */
    VERBS_RECEIPT
};

/* Each end climbs these in turn, and answers a greeting until the other has reached the top. */
enum verbs_stage {
    VERBS_UNCONNECTED,
    VERBS_CREATED,   /* this end has queue pairs */
    VERBS_LISTENING, /* they accept the other's packets */
    VERBS_READY      /* the other's are known to listen, so silence means death */
};

enum verbs_fate { VERBS_ALIVE, VERBS_CLOSED, VERBS_DEAD, VERBS_SEVERED /* alive, but the connection failed */ };

struct verbs_news {
    uint32_t kind;
    uint32_t receipt; /* if not 0, the sender repeats this until a VERBS_RECEIPT quotes it */
    uint32_t port;    /* VERBS_TEAM_FAILED: the recipient's */
    int32_t rank;
    int32_t what; /* a status or a fate */
};

struct verbs_datagram {
    uint32_t sender, sender_token, recipient_token;
    struct verbs_news news;
    /* The rest is for a greeting. */
    uint32_t stage, rail_count, slot_size;
    struct verbs_route rails[VERBS_MAX_RAILS];
};

/* ---- Reliable messages ---- */

enum verbs_kind {
    VERBS_DATA = 1, /* a fragment whose bytes follow */
    VERBS_OFFER,    /* a fragment for the receiver to read, on the rail by which the offer came */
    VERBS_CREDIT,
    VERBS_WITHDRAW, /* whatever is read from now on may no longer be the message */
    VERBS_FAREWELL
};

/* A link is a numbered stream of fragments, which may take any rail. */
struct verbs_header {
    uint32_t kind;
    uint32_t sender;
    uint32_t port;   /* the recipient's */
    uint32_t member; /* the sender's rank in the team */
    uint32_t number;
    uint32_t consumed; /* the first fragment in the other direction that the sender has not finished with */
    uint64_t left;     /* bytes from this fragment's start to the message's end */
};

/* Any kind but VERBS_DATA. Always sent inline, so it never waits for a buffer. */
struct verbs_note {
    struct verbs_header header;
    union {
        struct {
            uint64_t addr;
            uint32_t len, key;
        } offer;
        uint32_t neighbours[2]; /* VERBS_FAREWELL: whom the sender watched */
    };
};

/* Fragments that a link may have sent and not yet had credit for. */
enum { VERBS_WINDOW = 16 };

/* Just below wrap-around, so that any busy link exercises it. */
#define VERBS_FIRST_NUMBER (UINT32_MAX - 99)

_Static_assert(sizeof(struct verbs_address) == 32, "every rank keeps every address");
_Static_assert(sizeof(struct verbs_datagram) <= 256, "a datagram fits the smallest MTU");
_Static_assert(sizeof(struct verbs_header) == 32, "the bytes after it are aligned for any element");
_Static_assert(sizeof(struct verbs_note) == 48, "devices take this much inline");

#endif
