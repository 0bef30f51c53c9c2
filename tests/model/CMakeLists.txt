set(check ${CMAKE_CURRENT_SOURCE_DIR}/check)
lmngr_test(model-lines COMMAND ${check} lines RELAXED_PUBLISH:assertion RELAXED_ARRIVAL:assertion
           RELAXED_TAKE:assertion NO_ROOM_CHECK:assertion NO_PIECE_CHECK:assertion "NO_BRIEF_SLEEP:invalid end")
lmngr_test(model-offers COMMAND ${check} offers RELAXED_PUBLISH:assertion RELAXED_TAKE:assertion RELAXED_ASK:assertion
           RELAXED_PUSHED:assertion ANSWER_READ_FIRST:assertion WITHDRAWN_ONCE:assertion "NO_BRIEF_SLEEP:invalid end")
