set(check ${CMAKE_CURRENT_SOURCE_DIR}/check)
lmngr_test(model-lines COMMAND ${check} lines RELAXED_PUBLISH:assertion RELAXED_ARRIVAL:assertion
           RELAXED_TAKE:assertion RELAXED_DIRECTORY:assertion NO_ROOM_CHECK:assertion NO_PIECE_CHECK:assertion
           "NO_BRIEF_SLEEP:invalid end")
lmngr_test(model-groups COMMAND ${check} groups ONE_ACK:assertion INFERS_AFTER_BCAST:assertion
           INFERS_LAST_LINE:assertion CLAIMS_AFTER_BCAST:assertion)
lmngr_test(model-staging COMMAND ${check} staging "NO_RESERVE:invalid end" RESERVE_UNCHECKED:assertion)
lmngr_test(model-rendezvous COMMAND ${check} rendezvous RELAXED_PUBLISH:assertion RELAXED_TAKE:assertion
           RELAXED_ASK:assertion RELAXED_PUSHED:assertion ANSWER_READ_FIRST:assertion WITHDRAWN_ONCE:assertion
           "NO_BRIEF_SLEEP:invalid end")
lmngr_test(model-withdrawal COMMAND ${check} withdrawal NOT_EMPTIED:assertion STATE_READ_FIRST:assertion
           NOT_MARKED:assertion)
lmngr_test(model-areas COMMAND ${check} areas ANY_MARKER_ENDS:assertion NOT_CHECKED_AGAIN:assertion
           HOLDS_IGNORED:assertion)
lmngr_test(model-agreement COMMAND ${check} agreement NO_QUORUM:assertion TIES_WIN:assertion
           MEMBERS_FORGOTTEN:assertion DECIDED_AT_ONCE:assertion NOTICE_IGNORED:assertion)
