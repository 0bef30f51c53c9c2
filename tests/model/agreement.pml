/* The survivors' agreement, as in coll/create/agreement.c. Ranks of one node read each other's latest votes at any time,
 * give each other up with or without cause, and die. All that decide have the same members. tests/coll/agreement.c adds
 * more ranks, several nodes and votes that are delayed. */

#define RANKS 3
#define ALL ((1 << RANKS) - 1)
#define BIT(rank) (1 << (rank))
#define HAS(set, rank) (((set) & BIT(rank)) != 0)
#define COUNT(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2))
#define LOWEST(set) ((set) & -(set))

#define REPORTED 1
#define ACCEPTED 2
#define DECIDED 3

bool NO_QUORUM, TIES_WIN, MEMBERS_FORGOTTEN, DECIDED_AT_ONCE, NOTICE_IGNORED;
#define PLANT(name) now.name = getenv(#name) != NULL

/* A rank's vote. */
byte stage[RANKS], excluded[RANKS], seen_dead[RANKS], members[RANKS];
/* What it has heard in this ballot. */
byte reported[RANKS], accepted[RANKS], dead_by_votes[RANKS];
bool is_unanimous[RANKS];

byte dead, decision;

#define BALLOT (ALL & ~excluded[me])
#define MISSING (excluded[me] & ~seen_dead[me] & ~dead_by_votes[me])
#define IS_QUORUM (NO_QUORUM || COUNT(BALLOT) > COUNT(MISSING) || \
                   (COUNT(BALLOT) == COUNT(MISSING) && (TIES_WIN || LOWEST(BALLOT) < LOWEST(MISSING))))

inline exclude(set)
{
    if
    :: set & ~excluded[me] ->
        excluded[me] = excluded[me] | set;
        stage[me] = REPORTED;
        reported[me] = BIT(me);
        accepted[me] = BIT(me);
        dead_by_votes[me] = 0;
        is_unanimous[me] = members[me] != 0
    :: else
    fi
}

inline decide()
{
    stage[me] = DECIDED;
    assert(HAS(members[me], me) && (decision == 0 || decision == members[me]));
    decision = members[me]
}

inline take_vote(other)
{
    if
    :: HAS(excluded[other], me) -> exclude(BIT(other))
    :: !HAS(excluded[other], me) && stage[other] == DECIDED -> members[me] = members[other]; decide()
    :: else ->
        exclude(excluded[other]);
        if
        :: excluded[other] == excluded[me] ->
            reported[me] = reported[me] | BIT(other);
            dead_by_votes[me] = dead_by_votes[me] | seen_dead[other];
            is_unanimous[me] = is_unanimous[me] && members[other] == members[me];
            if
            :: stage[other] == ACCEPTED ->
                accepted[me] = accepted[me] | BIT(other);
                members[me] = members[other];
                stage[me] = ACCEPTED
            :: else
            fi
        :: else
        fi
    fi
}

#define IS_VOTING (stage[me] != DECIDED && !HAS(dead, me))
#define NEXT ((me + 1) % RANKS)
#define PREVIOUS ((me + 2) % RANKS)

#define WITH(other) \
    :: d_step { IS_VOTING && !HAS(excluded[me], other); take_vote(other) } \
    :: d_step { IS_VOTING; exclude(BIT(other)) } \
    :: d_step { IS_VOTING && HAS(dead, other) && (NOTICE_IGNORED || !HAS(excluded[other], me)); \
                seen_dead[me] = seen_dead[me] | BIT(other); exclude(BIT(other)) }

proctype rank(byte me)
{
end:
    do
    WITH(NEXT)
    WITH(PREVIOUS)
    :: d_step {
        IS_VOTING && stage[me] == REPORTED && reported[me] == BALLOT && IS_QUORUM;
        members[me] = (is_unanimous[me] && !MEMBERS_FORGOTTEN -> members[me] : BALLOT);
        stage[me] = ACCEPTED
    }
    :: d_step { IS_VOTING && stage[me] == ACCEPTED && (accepted[me] == BALLOT || DECIDED_AT_ONCE); decide() }
    :: d_step { !HAS(dead, me); dead = dead | BIT(me) }
    od
}

init
{
    byte me;
    atomic {
        c_code {
            PLANT(NO_QUORUM); PLANT(TIES_WIN); PLANT(MEMBERS_FORGOTTEN); PLANT(DECIDED_AT_ONCE); PLANT(NOTICE_IGNORED);
        };
        for (me : 0 .. RANKS - 1) {
            stage[me] = REPORTED;
            reported[me] = BIT(me);
            accepted[me] = BIT(me);
            run rank(me)
        }
    }
}
