/* Scarce staging, as in bcol/shm/staging.h. Each rank sends to each peer through one shared piece, in any
 * order, and takes its peers' chunks in a fixed order of its own. With a reserve for each channel, all arrive. */

#define RANKS 3
#define CHUNKS 2

bool NO_RESERVE, RESERVE_UNCHECKED;
#define PLANT(name) now.name = getenv(#name) != NULL

#define PAIR(from, to) ((from) * RANKS + (to))
#define BYTES(pair, chunk) (1 + CHUNKS * (pair) + (chunk))
#define chunks_of(pair) ((pair) < RANKS -> CHUNKS : 1)

byte sent[RANKS * RANKS], taken[RANKS * RANKS], reserve[RANKS * RANKS];
bool in_reserve[RANKS * RANKS * CHUNKS];
byte piece[RANKS], piece_pair[RANKS], last_in_piece[RANKS];

#define piece_is_free (taken[piece_pair[me]] >= last_in_piece[me])

proctype send(byte me; byte pair)
{
    do
    :: d_step {
        sent[pair] < chunks_of(pair) && piece_is_free;
        piece[me] = BYTES(pair, sent[pair]);
        sent[pair]++;
        piece_pair[me] = pair;
        last_in_piece[me] = sent[pair]
    }
    :: d_step {
        sent[pair] < chunks_of(pair) && !piece_is_free && !NO_RESERVE && (RESERVE_UNCHECKED || taken[pair] == sent[pair]);
        reserve[pair] = BYTES(pair, sent[pair]);
        in_reserve[pair * CHUNKS + sent[pair]] = true;
        sent[pair]++
    }
    :: sent[pair] == chunks_of(pair) -> break
    od
}

inline take_all(from)
{
    do
    :: d_step {
        taken[PAIR(from, me)] < sent[PAIR(from, me)];
        assert((in_reserve[PAIR(from, me) * CHUNKS + taken[PAIR(from, me)]] -> reserve[PAIR(from, me)] : piece[from]) ==
               BYTES(PAIR(from, me), taken[PAIR(from, me)]));
        in_reserve[PAIR(from, me) * CHUNKS + taken[PAIR(from, me)]] = false;
        taken[PAIR(from, me)]++
    }
    :: taken[PAIR(from, me)] == chunks_of(PAIR(from, me)) -> break
    od
}

proctype receive(byte me)
{
    take_all((me + 1) % RANKS);
    take_all((me + 2) % RANKS)
}

init
{
    byte me;
    atomic {
        c_code { PLANT(NO_RESERVE); PLANT(RESERVE_UNCHECKED); };
        for (me : 0 .. RANKS - 1) {
            run send(me, PAIR(me, (me + 1) % RANKS));
            run send(me, PAIR(me, (me + 2) % RANKS));
            run receive(me)
        }
    }
}
