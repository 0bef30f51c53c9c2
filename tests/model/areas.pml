/* Looking for an area, as in bcol/shm/areas.c, while its owner withdraws others and uses them again in any bucket.
 * A reader never misses an area that stays published, and holds only the one that it asked for. */

#define AREAS 3
#define BUCKETS 2
#define CHANGES 4
#define MARKER(bucket) (AREAS + (bucket))
#define BUCKET(number) ((number) % BUCKETS)

bool ANY_MARKER_ENDS, NOT_CHECKED_AGAIN, HOLDS_IGNORED;
#define PLANT(name) now.name = getenv(#name) != NULL

byte first[BUCKETS], number[AREAS], next[AREAS], users[AREAS];
bool is_listed[AREAS], wanted_was_withdrawn;

/* At the start, all the areas are in one chain, and the last has this number. */
#define WANTED 0

inline withdraw(area)
{
    wanted_was_withdrawn = wanted_was_withdrawn || number[area] == WANTED;
    if
    :: d_step { users[area] == 1 || HOLDS_IGNORED; users[area] = 0 } ->
        d_step {
            if
            :: first[BUCKET(number[area])] == area -> first[BUCKET(number[area])] = next[area]
            :: else ->
                before = first[BUCKET(number[area])];
                do
                :: next[before] == area -> break
                :: else -> before = next[before]
                od;
                next[before] = next[area];
                before = 0
            fi;
            is_listed[area] = false
        }
    :: users[area] != 1
    fi
}

inline publish(area, new_number)
{
    number[area] = new_number;
    next[area] = first[BUCKET(number[area])];
    users[area] = 1;
    d_step { first[BUCKET(number[area])] = area; is_listed[area] = true }
}

proctype owner()
{
    byte change, area, before;
    for (change : 1 .. CHANGES) {
        select (area : 0 .. AREAS - 1);
        if
        :: is_listed[area] -> withdraw(area)
        :: !is_listed[area] -> publish(area, 10 + 2 * change)
        :: !is_listed[area] -> publish(area, 11 + 2 * change)
        fi
    }
}

proctype reader()
{
    byte place = first[BUCKET(WANTED)];
    bool holds;
    do
    :: place == MARKER(BUCKET(WANTED)) || (place >= AREAS && ANY_MARKER_ENDS) -> break
    :: place >= AREAS && place != MARKER(BUCKET(WANTED)) && !ANY_MARKER_ENDS -> place = first[BUCKET(WANTED)]
    :: place < AREAS ->
        if
        :: number[place] == WANTED ->
            d_step { holds = users[place] > 0; users[place] = users[place] + holds };
            if
            :: holds && number[place] != WANTED && !NOT_CHECKED_AGAIN -> d_step { users[place]--; holds = false }
            :: else
            fi;
            break
        :: else -> place = next[place]
        fi
    od;
    assert((holds -> number[place] == WANTED && users[place] > 1 : wanted_was_withdrawn))
}

init
{
    byte area;
    atomic {
        c_code { PLANT(ANY_MARKER_ENDS); PLANT(NOT_CHECKED_AGAIN); PLANT(HOLDS_IGNORED); };
        for (area : 0 .. AREAS - 1) {
            number[area] = 2 * (AREAS - 1 - area);
            next[area] = area + 1;
            users[area] = 1;
            is_listed[area] = true
        }
        first[1] = MARKER(1);
        run owner();
        run reader()
    }
}
