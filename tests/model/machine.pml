/* Two ranks, on a machine whose stores wait in a buffer and reach memory in any order, except that a release follows
 * all earlier stores of its rank. A model that includes this defines sender(), receiver() and LOCATIONS,
 * at most 15, of which the first two are the ranks' `asleep` words. Where a load's place matters, the model
 * itself tries the other places. */

#define SENDER 0
#define RECEIVER 1
#define ASLEEP(rank) (rank)
#define BIT(location) (1 << (location))

/* Faults that the verifier's environment can plant, so that one build of it serves for all. */
bool RELAXED_PUBLISH, RELAXED_ARRIVAL, RELAXED_TAKE, RELAXED_ASK, RELAXED_PUSHED, RELAXED_DIRECTORY;
bool NO_ROOM_CHECK, NO_PIECE_CHECK, NO_BRIEF_SLEEP, ANSWER_READ_FIRST, WITHDRAWN_ONCE;
#define PLANT(name) now.name = getenv(#name) != NULL

typedef store_buffer {
    short pending;          /* a bit for each location */
    byte value[LOCATIONS];
    short after[LOCATIONS]; /* the pending stores that this one must follow */
    short awaited           /* those that were pending when the other rank began a brief sleep */
}

byte memory[LOCATIONS];
store_buffer buffers[2];
bool about_to_sleep[2];

#define load(me, location) \
    ((buffers[me].pending & BIT(location)) -> buffers[me].value[location] : memory[location])

inline store_with(me, location, new_value, releases)
{
    d_step {
        (buffers[me].pending & BIT(location)) == 0;
        buffers[me].value[location] = new_value;
        buffers[me].after[location] = (releases -> buffers[me].pending : 0);
        buffers[me].pending = buffers[me].pending | BIT(location)
    }
}

#define store(me, location, new_value) store_with(me, location, new_value, false)

/* Sequentially consistent, and so a release too. */
inline compare_and_swap(me, location, expected, new_value, swapped)
{
    d_step {
        buffers[me].pending == 0;
        swapped = memory[location] == expected;
        memory[location] = (swapped -> new_value : memory[location])
    }
}

hidden byte other;

proctype drain(byte owner; byte location)
{
end:
    do
    :: d_step {
        (buffers[owner].pending & BIT(location)) && buffers[owner].after[location] == 0;
        memory[location] = buffers[owner].value[location];
        buffers[owner].value[location] = 0;
        buffers[owner].pending = buffers[owner].pending & ~BIT(location);
        buffers[owner].awaited = buffers[owner].awaited & ~BIT(location);
        for (other : 0 .. LOCATIONS - 1) {
            buffers[owner].after[other] = buffers[owner].after[other] & ~BIT(location)
        }
        skip
    }
    od
}

init
{
    byte location;
    atomic {
        c_code {
            PLANT(RELAXED_PUBLISH); PLANT(RELAXED_ARRIVAL); PLANT(RELAXED_TAKE); PLANT(RELAXED_ASK);
            PLANT(RELAXED_PUSHED); PLANT(NO_ROOM_CHECK); PLANT(NO_PIECE_CHECK); PLANT(NO_BRIEF_SLEEP);
            PLANT(ANSWER_READ_FIRST); PLANT(WITHDRAWN_ONCE); PLANT(RELAXED_DIRECTORY);
        };
        for (location : 2 .. LOCATIONS - 1) {
            run drain(SENDER, location);
            run drain(RECEIVER, location)
        }
        run sender();
        run receiver()
    }
}

/* shm_notify() and bcol_shm_wake(). Nothing orders the load after the store that it announces. */
inline notify(me)
{
    if
    :: memory[ASLEEP(1 - me)] -> d_step { buffers[me].pending == 0; memory[ASLEEP(1 - me)] = 0 }
    :: else
    fi
}

/* bcol_shm_sleep(), between two polls. A brief sleep lasts until the stores that were on their way have arrived. A
 * long one has no time limit here, so a lost wake-up is a deadlock. */
inline sleep(me)
{
    if
    :: !memory[ASLEEP(me)] ->
        d_step { buffers[me].pending == 0; memory[ASLEEP(me)] = 1; about_to_sleep[me] = !NO_BRIEF_SLEEP }
    :: memory[ASLEEP(me)] && about_to_sleep[me] ->
        d_step { about_to_sleep[me] = false; buffers[1 - me].awaited = buffers[1 - me].pending };
        d_step { buffers[1 - me].awaited == 0 || !memory[ASLEEP(me)]; buffers[1 - me].awaited = 0 }
    :: memory[ASLEEP(me)] && !about_to_sleep[me] ->
        !memory[ASLEEP(me)]
    fi
}

#define await(me, condition) do :: (condition) -> break :: else -> sleep(me) od
