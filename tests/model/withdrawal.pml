/* A receiver withdraws its request for a push, as in bcol/shm/rendezvous.c, while the sender may be stopped and resumed
 * anywhere outside a system call. No byte is written after the buffer has gone back to its user. */

mtype = { ASKED, PUSHING, WITHDRAWN, NOT_PUSHED };

bool NOT_EMPTIED, STATE_READ_FIRST, NOT_MARKED;
#define PLANT(name) now.name = getenv(#name) != NULL

mtype answer = ASKED;
bool has_len, in_kernel, stopped, returned;

proctype sender() provided (!stopped)
{
    bool writes;
    do
    :: answer == ASKED ->
        has_len = true;
        if
        :: d_step { answer == ASKED; answer = PUSHING } ->
            in_kernel = true;
            writes = has_len;
            assert(!(writes && returned));
            in_kernel = false;
            d_step { answer = (answer == PUSHING -> ASKED : NOT_PUSHED) }
        :: answer != ASKED
        fi
    :: else -> break
    od
}

proctype signals()
{
end:
    do
    :: d_step { !in_kernel; stopped = !stopped }
    od
}

proctype receiver()
{
    d_step { answer = (answer == ASKED -> NOT_PUSHED : (NOT_MARKED -> PUSHING : WITHDRAWN)) };
    if
    :: answer == NOT_PUSHED
    :: else ->
        if
        :: STATE_READ_FIRST -> answer == NOT_PUSHED || stopped; has_len = false
        :: else -> has_len = has_len && NOT_EMPTIED; answer == NOT_PUSHED || stopped
        fi
    fi;
    returned = true
}

init
{
    atomic {
        c_code { PLANT(NOT_EMPTIED); PLANT(STATE_READ_FIRST); PLANT(NOT_MARKED); };
        run sender();
        run signals();
        run receiver()
    }
}
