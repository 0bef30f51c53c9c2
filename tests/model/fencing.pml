/* A rail fails under a transfer, as in net/protocol. The sender writes version 1 of a block over rail A, gives up on
 * that rail at any moment, and sends the block again over rail B. Once that is acknowledged it sends version 2. What
 * was stuck on A may be delivered at any time, and must never land on top of a later version.
 *
 * Over A the block is either a numbered frame, which comes in two halves, or a remote write, which the receiver's
 * adapter places without its process. */

mtype = { FRAME, FENCE, FIRST_HALF, SECOND_HALF, WRITE };

bool NO_TAKEOVER, OLD_FRAMES_PLACED, NO_FENCE, FENCE_LAST, FENCE_IGNORED, DELIVERED_TWICE;
#define PLANT(name) now.name = getenv(#name) != NULL

chan rail_a = [2] of { mtype };
chan rail_b = [3] of { mtype, byte, byte }; /* kind, number, version */
byte block[2], expected, acknowledged, deliveries, completed;
bool a_is_open = true, a_owns_frame;

inline place(half, version)
{
    assert(version > completed || block[half] == version);
    block[half] = version
}

proctype sender()
{
    byte number;
    bool writes;
    if
    :: writes = true; rail_a!WRITE
    :: rail_a!FIRST_HALF; rail_a!SECOND_HALF
    fi;
    if
    :: writes && !NO_FENCE && !FENCE_LAST -> rail_b!FENCE(number, 0); number++
    :: else
    fi;
    rail_b!FRAME(number, 1);
    number++;
    acknowledged == number;
    completed = 1;
    rail_b!FRAME(number, 2);
    number++;
    acknowledged == number;
    completed = 2;
    assert(block[0] == 2 && block[1] == 2 && deliveries == 2);
    if
    :: writes && FENCE_LAST -> rail_b!FENCE(number, 0)
    :: else
    fi
}

proctype receiver()
{
    byte number, version;
end:
    do
    :: atomic { rail_a?WRITE -> if :: a_is_open -> place(0, 1); place(1, 1) :: else fi }
    :: atomic {
        rail_a?FIRST_HALF ->
        a_owns_frame = expected == 0 || OLD_FRAMES_PLACED;
        if :: a_owns_frame -> place(0, 1) :: else fi
    }
    :: atomic {
        rail_a?SECOND_HALF ->
        if :: a_owns_frame -> place(1, 1) :: else fi;
        if :: a_owns_frame && expected == 0 -> expected++; deliveries++ :: else fi
    }
    :: atomic { rail_b?FENCE(number, version) -> a_is_open = FENCE_IGNORED; expected++ }
    :: atomic {
        rail_b?FRAME(number, version) ->
        if
        :: number == expected || DELIVERED_TWICE ->
            a_owns_frame = a_owns_frame && NO_TAKEOVER;
            block[0] = version;
            block[1] = version;
            expected = number + 1;
            deliveries++
        :: else
        fi
    }
    :: acknowledged != expected -> acknowledged = expected
    od
}

init
{
    c_code {
        PLANT(NO_TAKEOVER); PLANT(OLD_FRAMES_PLACED); PLANT(NO_FENCE); PLANT(FENCE_LAST); PLANT(FENCE_IGNORED);
        PLANT(DELIVERED_TWICE);
    };
    atomic { run sender(); run receiver() }
}
