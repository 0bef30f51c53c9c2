/* A group's channels, as in bcol/shm/tree_operations.c: each rank writes one ring that all the others read, in any
 * series of exchanges and broadcasts. No line is overwritten before its last reader has finished, although writers
 * infer acks and claim their next line early. Memory is in order here; lines.pml covers that. */

#define RANKS 3
#define CALLS 4
#define DEPTH 2
#define EXCHANGE RANKS /* a call is this, or a broadcast's root */

bool ONE_ACK, INFERS_AFTER_BCAST, INFERS_LAST_LINE, CLAIMS_AFTER_BCAST;
#define PLANT(name) now.name = getenv(#name) != NULL

typedef channel { byte flag[DEPTH], payload[DEPTH], taken[RANKS] }
channel channels[RANKS];
byte calls[CALLS];

#define ack(reader) channels[me].taken[(me + reader) % RANKS]
#define least_ack ((ONE_ACK || ack(1) < ack(2)) -> ack(1) : ack(2))

inline post()
{
    if
    :: sent - acknowledged < DEPTH
    :: else -> d_step { sent - least_ack < DEPTH; acknowledged = least_ack }
    fi;
    d_step { sent++; channels[me].payload[sent % DEPTH] = call + 1 };
    channels[me].flag[sent % DEPTH] = sent
}

inline take(writer)
{
    d_step {
        channels[writer].flag[(channels[writer].taken[me] + 1) % DEPTH] > channels[writer].taken[me];
        assert(channels[writer].payload[(channels[writer].taken[me] + 1) % DEPTH] == call + 1);
        channels[writer].taken[me]++
    }
}

/* shm_infer_acks() and claim_next_lines(). */
#define infer() acknowledged = (INFERS_LAST_LINE -> sent : (acknowledged < sent -> sent - 1 : acknowledged))
#define claim() channels[me].payload[(sent + 1) % DEPTH] = 0

proctype rank(byte me)
{
    byte call, sent, acknowledged;
    for (call : 0 .. CALLS - 1) {
        if
        :: calls[call] == EXCHANGE ->
            post();
            take((me + 1) % RANKS);
            take((me + 2) % RANKS);
            d_step { infer(); claim() }
        :: calls[call] == me ->
            post();
            if
            :: INFERS_AFTER_BCAST -> infer()
            :: CLAIMS_AFTER_BCAST -> claim()
            :: else
            fi
        :: else -> take(calls[call])
        fi
    }
}

init
{
    byte i;
    atomic {
        c_code { PLANT(ONE_ACK); PLANT(INFERS_AFTER_BCAST); PLANT(INFERS_LAST_LINE); PLANT(CLAIMS_AFTER_BCAST); };
        for (i : 0 .. CALLS - 1) {
            if
            :: calls[i] = 0
            :: calls[i] = 1
            :: calls[i] = EXCHANGE
            fi
        }
        for (i : 0 .. RANKS - 1) {
            run rank(i)
        }
    }
}
