/* Lines, staging and acks, as in bcol/shm/ring.h: every message arrives whole and in order, although the channel
 * is made late in memory that another has used, and lines and pieces are reused. Neither rank sleeps for ever. */

#define MESSAGES 3
#define DEPTH 2
#define PIECES 2

#define TAKEN 2
#define FLAG(count) (3 + (count) % DEPTH)
#define PAYLOAD(count) (3 + DEPTH + (count) % DEPTH)
#define PIECE(index) (3 + 2 * DEPTH + (index))
#define DIRECTORY (3 + 2 * DEPTH + PIECES)
#define LOCATIONS (DIRECTORY + 1)

#include "machine.pml"

/* A flag is a count and a kind. Message n's bytes are BYTES(n), and a staged line's payload is its piece. */
#define flag_of(count, staged) (2 * (count) + (staged))
#define BYTES(count) (100 + (count))

proctype sender()
{
    byte sent, piece, last_in_piece[PIECES];
    bool staged;
    /* What an earlier channel left behind. */
    memory[FLAG(1)] = flag_of(1, 0);
    store(SENDER, FLAG(1), 0);
    store_with(SENDER, DIRECTORY, 1, !RELAXED_DIRECTORY);
    do
    :: sent == MESSAGES -> break
    :: else ->
        await(SENDER, NO_ROOM_CHECK || load(SENDER, TAKEN) + DEPTH > sent);
        sent++;
        if
        :: staged = false;
            store(SENDER, PAYLOAD(sent), BYTES(sent))
        :: staged = true;
            /* A message may start again from the first piece. */
            if
            :: piece = (piece + 1) % PIECES
            :: piece = 0
            fi;
            await(SENDER, NO_PIECE_CHECK || load(SENDER, TAKEN) >= last_in_piece[piece]);
            store(SENDER, PIECE(piece), BYTES(sent));
            store(SENDER, PAYLOAD(sent), piece);
            last_in_piece[piece] = sent
        fi;
        store_with(SENDER, FLAG(sent), flag_of(sent, staged), !RELAXED_PUBLISH);
        notify(SENDER)
    od;
    await(SENDER, load(SENDER, TAKEN) == MESSAGES)
}

inline check_bytes()
{
    assert(!staged || payload < PIECES);
    assert((staged -> load(RECEIVER, PIECE(payload)) : payload) == BYTES(count))
}

inline take()
{
    store_with(RECEIVER, TAKEN, count, !RELAXED_TAKE);
    notify(RECEIVER)
}

proctype receiver()
{
    byte count, payload;
    bool staged;
    await(RECEIVER, load(RECEIVER, DIRECTORY));
    for (count : 1 .. MESSAGES) {
        /* Without an acquire, the payload may be read before the flag. */
        payload = (RELAXED_ARRIVAL -> load(RECEIVER, PAYLOAD(count)) : 0);
        await(RECEIVER, load(RECEIVER, FLAG(count)) / 2 == count);
        staged = load(RECEIVER, FLAG(count)) % 2;
        payload = (RELAXED_ARRIVAL -> payload : load(RECEIVER, PAYLOAD(count)));
        /* Without a release, the bytes may be read after the ack is written. */
        if
        :: check_bytes(); take()
        :: RELAXED_TAKE -> take(); check_bytes()
        fi
    }
}
