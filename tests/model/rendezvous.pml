/* A rendezvous, as in bcol/shm/rendezvous.c. The receiver reads the sender's buffer, asks the sender to push a share of it,
 * refuses, or gives up. Every byte arrives or is staged, and neither touches a buffer that has gone back to its user. */

#define SLICES 2

#define OFFER 2
#define TAKEN 3
#define ANSWER 4
#define FROM 5 /* a slice plus one, so that a stale zero shows */
#define SOURCE(slice) (6 + (slice))
#define TARGET(slice) (6 + SLICES + (slice))
#define LOCATIONS (6 + 2 * SLICES)

#include "machine.pml"

#define ASKED 1
#define PUSHING 2
#define PUSHED 3
#define NOT_PUSHED 4
#define REFUSED 5
#define WITHDRAWN 6

#define DATA 7
#define REUSED 8

bool gave_up, refused;
byte staged_from = SLICES;

inline push_slice()
{
    slice = load(SENDER, FROM);
    assert(slice > 0);
    slice = (slice - 1 > pushed -> slice - 1 : pushed);
    if
    :: answer = NOT_PUSHED
    :: assert(!gave_up);
        store(SENDER, TARGET(slice), DATA);
        pushed = slice + 1;
        answer = (pushed == SLICES -> PUSHED : ASKED)
    fi;
    if
    :: RELAXED_PUSHED -> store(SENDER, ANSWER, answer)
    :: else ->
        compare_and_swap(SENDER, ANSWER, PUSHING, answer, swapped);
        if
        :: swapped
        :: else -> compare_and_swap(SENDER, ANSWER, WITHDRAWN, NOT_PUSHED, swapped); assert(swapped)
        fi
    fi;
    notify(SENDER)
}

proctype sender()
{
    byte answer, slice, pushed;
    bool taken, swapped;
    store(SENDER, SOURCE(0), DATA);
    store(SENDER, SOURCE(1), DATA);
    store_with(SENDER, OFFER, 1, !RELAXED_PUBLISH);
    notify(SENDER);
    do
    :: if
        :: ANSWER_READ_FIRST -> answer = load(SENDER, ANSWER); taken = load(SENDER, TAKEN)
        :: else -> taken = load(SENDER, TAKEN); answer = load(SENDER, ANSWER)
        fi;
        if
        :: taken -> break
        :: !taken && answer == ASKED ->
            compare_and_swap(SENDER, ANSWER, ASKED, PUSHING, swapped);
            if
            :: swapped -> push_slice()
            :: else
            fi
        :: !taken && answer != ASKED && gave_up -> goto failed
        :: else -> sleep(SENDER)
        fi
    od;
    assert(refused == (answer == REFUSED));
    assert(!refused || load(SENDER, FROM) == staged_from + 1);
    store(SENDER, SOURCE(0), REUSED);
    store(SENDER, SOURCE(1), REUSED);
failed:
    skip
}

/* Reads slices from `done` up to `limit`, unless the system call fails. */
inline pull(limit)
{
    do
    :: done < limit -> assert(load(RECEIVER, SOURCE(done)) == DATA); done++
    :: done < limit -> unreadable = true; break
    :: done >= limit -> break
    od
}

/* withdraw_request() of a sender that is not stopped, for which see withdrawal.pml; and then the failure notice. */
inline give_up()
{
    do
    :: answer = load(RECEIVER, ANSWER);
        if
        :: answer == ASKED -> compare_and_swap(RECEIVER, ANSWER, ASKED, NOT_PUSHED, swapped)
        :: answer == PUSHING -> compare_and_swap(RECEIVER, ANSWER, PUSHING, WITHDRAWN, swapped)
        :: else -> break
        fi;
        if
        :: WITHDRAWN_ONCE -> break
        :: else
        fi
    od;
    load(RECEIVER, ANSWER) != WITHDRAWN;
    skip;
    d_step { gave_up = true; memory[ASLEEP(SENDER)] = 0 };
    assert((buffers[SENDER].pending & (BIT(TARGET(0)) | BIT(TARGET(1)))) == 0);
    /* The sender also looks for failures by the clock. */
end_failed:
    do
    :: d_step { memory[ASLEEP(SENDER)]; memory[ASLEEP(SENDER)] = 0 }
    od
}

inline be_helped()
{
    if
    :: share = 0
    :: share = 1
    fi;
    store(RECEIVER, FROM, share + 1);
    store_with(RECEIVER, ANSWER, ASKED, !RELAXED_ASK);
    notify(RECEIVER);
    pull(share);
    do
    :: answer = load(RECEIVER, ANSWER);
        if
        :: answer == PUSHED || answer == NOT_PUSHED -> break
        :: else ->
            if
            :: true -> sleep(RECEIVER)
            :: true -> give_up()
            fi
        fi
    od;
    if
    :: !unreadable && answer == PUSHED ->
        assert((share > 0 || load(RECEIVER, TARGET(0)) == DATA) && load(RECEIVER, TARGET(1)) == DATA)
    :: !unreadable && answer == NOT_PUSHED -> pull(SLICES)
    :: else
    fi;
    done = 0
}

proctype receiver()
{
    byte answer, share, done;
    bool swapped, unreadable;
    await(RECEIVER, load(RECEIVER, OFFER));
    if
    :: pull(SLICES)
    :: be_helped()
    fi;
    if
    :: unreadable ->
        d_step { refused = true; staged_from = done };
        store(RECEIVER, FROM, done + 1);
        store_with(RECEIVER, ANSWER, REFUSED, true)
    :: else
    fi;
    store_with(RECEIVER, TAKEN, 1, !RELAXED_TAKE);
    notify(RECEIVER)
}
