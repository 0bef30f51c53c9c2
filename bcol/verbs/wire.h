/* Everything that crosses the network. Fields are in the host's byte order; VERBS_LAYOUT shows any difference. */
#ifndef BCOL_VERBS_WIRE_H
#define BCOL_VERBS_WIRE_H

#include "bcol/modules.h"
#include "bcol/verbs/choose.h"

enum { VERBS_LAYOUT = 0x4c03 };

/* A queue pair, and the way to its port. */
struct verbs_route {
    uint8_t gid[16];
    uint32_t qp_number;
    uint16_t lid;
    uint8_t mtu;   /* enum ibv_mtu */
    uint8_t reads; /* RDMA reads that it answers at once */
};

/* What every rank learns of every other, and sums up by node. */
struct verbs_address {
    uint16_t layout;
    uint8_t has_host, wants_trial;
    int32_t pid;
    uint32_t pid_namespace;
    int16_t numa_node; /* -1 unless it is bound within one */
    /* The rest comes only from a node's first rank. */
    uint8_t ethernet, rail_count;
    int16_t rail_numa_nodes[VERBS_MAX_RAILS];
    uint32_t token; /* random; a datagram must quote that of its recipient's node */
    struct verbs_route datagrams;
};

/* ---- Datagrams, which may be lost or repeated ---- */

enum verbs_datagram_kind {
    VERBS_GREETING = 1, /* the sender's queue pairs for the recipient */
    VERBS_HELLO,        /* to a node's first rank, from another that has opened its devices */
    VERBS_INQUIRY,      /* asks a first rank where `rank` is, and what became of it */
    VERBS_FATE,         /* the answer, or the sender's own news */
    VERBS_RECEIPT,
    /* Bulletins, which reach every rank that has opened its devices. */
    VERBS_DIED,
    VERBS_TEAM_FAILED
};

/* Each end climbs these in turn, and answers a greeting until the other has reached the top. */
enum verbs_stage {
    VERBS_UNCONNECTED,
    VERBS_CREATED,   /* this end has queue pairs */
    VERBS_LISTENING, /* they accept the other's packets */
    VERBS_READY      /* the other's are known to listen */
};

enum verbs_fate { VERBS_ALIVE, VERBS_CLOSED, VERBS_DEAD, VERBS_SEVERED /* alive, but without a connection */ };

/* Names a team throughout the job: its first member, and the id of that member's port. */
struct verbs_team {
    int32_t rank;
    uint32_t port;
};

struct verbs_news {
    uint32_t kind;
    uint32_t receipt; /* if not 0, the sender repeats this until a VERBS_RECEIPT quotes it */
    int32_t rank;
    int32_t what; /* a status or a fate */
    struct verbs_team team;
};

struct verbs_datagram {
    uint32_t sender, token, reply_token;
    struct verbs_route reply_to;
    struct verbs_news news;
    /* The rest is for a greeting. An answer to an inquiry gives the rank's mailbox as its one rail, if it has any. */
    uint8_t stage, rail_count;
    uint16_t slot_size;
    struct verbs_route rails[VERBS_MAX_RAILS];
};

/* ---- Reliable messages ---- */

enum verbs_kind {
    VERBS_DATA = 1, /* a fragment whose bytes follow */
    VERBS_OFFER,    /* a fragment for the receiver to read, on the rail by which the offer came */
    VERBS_CREDIT,
    VERBS_TAKEN,    /* credit that ends with an offer, sent behind its reads on their rail */
    VERBS_WITHDRAW, /* whatever is read from now on may no longer be the message */
    VERBS_FAREWELL
};

/* A link is a numbered stream of fragments, which may take any rail. */
struct verbs_header {
    uint32_t sender;
    uint32_t port;   /* the recipient's */
    uint32_t member; /* the sender's rank in the team */
    uint32_t number;
    uint32_t consumed; /* the first fragment in the other direction that the sender has not finished with */
    uint32_t signature;
    uint64_t kind : 8;
    uint64_t left : 56; /* bytes from this fragment's start to the message's end */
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

#define VERBS_LONGEST ((UINT64_C(1) << 56) - 1)

_Static_assert(sizeof(struct verbs_address) <= 64, "every rank gathers every address");
_Static_assert(sizeof(struct verbs_datagram) <= 256, "a datagram fits the smallest MTU");
_Static_assert(sizeof(struct verbs_header) == 32, "the bytes after it are aligned for any element");
_Static_assert(sizeof(struct verbs_note) == 48, "devices take this much inline");

#endif
