/* Passing on a call without knowing its types. Every argument of an MPI function is a pointer or an integer, and on
 * 64-bit Linux each travels in one register or one stack word. */
#ifndef COLL_MPI_WORDS_H
#define COLL_MPI_WORDS_H

#include <stdint.h>

_Static_assert(sizeof(uintptr_t) == 8, "an MPI_Count must fit in one word");

/* COLL_WORDS(3, uintptr_t) declares three parameters, and COLL_WORDS(3, ) passes them on. */
#define COLL_WORDS(count, type) COLL_WORDS_##count(type)
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define COLL_WORDS_1(type) type word1
#define COLL_WORDS_2(type) COLL_WORDS_1(type), type word2
#define COLL_WORDS_3(type) COLL_WORDS_2(type), type word3
#define COLL_WORDS_4(type) COLL_WORDS_3(type), type word4
#define COLL_WORDS_5(type) COLL_WORDS_4(type), type word5
#define COLL_WORDS_6(type) COLL_WORDS_5(type), type word6
#define COLL_WORDS_7(type) COLL_WORDS_6(type), type word7
#define COLL_WORDS_8(type) COLL_WORDS_7(type), type word8
#define COLL_WORDS_9(type) COLL_WORDS_8(type), type word9
#define COLL_WORDS_10(type) COLL_WORDS_9(type), type word10
#define COLL_WORDS_11(type) COLL_WORDS_10(type), type word11
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
