/* What agents send each other on a stream: frames, each a struct net_wire, a header and a payload. */
#ifndef NET_WIRE_H
#define NET_WIRE_H

#include "net/driver/driver.h"

enum net_kind {
    /* A connection begins with these four, from the caller and the callee in turn. */
    NET_HELLO = 1, /* struct net_greeting */
    NET_CHALLENGE, /* struct net_greeting, and then a struct net_verdict */
    NET_JOIN,      /* struct net_join */
    NET_WELCOME,   /* struct net_verdict */
    /* These are numbered, and kept by their sender until they are acknowledged. */
    NET_DATA,  /* the header and payload are the user's */
    NET_FENCE, /* struct net_fence */
    /* These concern one connection, and are lost with it. */
    NET_ACK,
    NET_PING, /* asks for a NET_ACK */
    NET_CARD, /* struct net_card */
    NET_BYE,
    NET_KINDS
};

enum { NET_WIRE_EARLY = 1, NET_WIRE_ACK_NOW = 2 };

struct net_wire {
    uint8_t kind, flags;
    uint16_t header_len;
    uint32_t len;
    uint32_t number;
    uint32_t expected; /* the first numbered frame in the other direction that the sender has not delivered */
    uint32_t received; /* the bytes that the sender has had on this stream, modulo 2^32 */
};

/* A proof is made with the callee's secret, over the frame's kind and the nonces so far. */
struct net_greeting {
    uint64_t nonce, proof;
};

struct net_verdict {
    uint64_t session;
    int32_t status; /* LMNGR_PENDING if another connection serves, or else why there will be none */
    char reason[244];
};

/* A session is one end's record of the other. Numbering starts anew with each, so the two must belong together. */
struct net_join {
    uint64_t proof;
    uint64_t session, known_session; /* the caller's, and the callee's unless they have never met */
    uint32_t rail, generation;
    struct net_address address; /* the caller's, with its secret masked */
};

/* The sender has closed this connection of the network with remote access. */
struct net_fence {
    uint32_t rail, generation;
};

/* Introduces a stream that cannot listen. */
struct net_card {
    uint32_t rail, generation;
    uint64_t is_answer;
    char card[NET_CARD_BYTES];
    struct net_verdict verdict;
};

/* A sender has at most so much unacknowledged, and one frame more. */
enum { NET_WINDOW_BYTES = 16 << 20, NET_WINDOW_FRAMES = 4096 };

/* Just below wrap-around, so that any busy peer exercises it. */
#define NET_FIRST_NUMBER (UINT32_MAX - 99)

static inline bool net_is_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

#endif
