/* Passing on a call without knowing its types. Every argument of an MPI function is a pointer or an integer, and on
 * 64-bit Linux each travels in one register or one stack word. */
#ifndef HOSTS_PMPI_WORDS_H
#define HOSTS_PMPI_WORDS_H

#include <stdint.h>

_Static_assert(sizeof(uintptr_t) == 8, "an MPI_Count must fit in one word");

/* DROPIN_WORDS(3, uintptr_t) declares three parameters, and DROPIN_WORDS(3, ) passes them on. */
#define DROPIN_WORDS(count, type) DROPIN_WORDS_##count(type)
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DROPIN_WORDS_1(type) type word1
#define DROPIN_WORDS_2(type) DROPIN_WORDS_1(type), type word2
#define DROPIN_WORDS_3(type) DROPIN_WORDS_2(type), type word3
#define DROPIN_WORDS_4(type) DROPIN_WORDS_3(type), type word4
#define DROPIN_WORDS_5(type) DROPIN_WORDS_4(type), type word5
#define DROPIN_WORDS_6(type) DROPIN_WORDS_5(type), type word6
#define DROPIN_WORDS_7(type) DROPIN_WORDS_6(type), type word7
#define DROPIN_WORDS_8(type) DROPIN_WORDS_7(type), type word8
#define DROPIN_WORDS_9(type) DROPIN_WORDS_8(type), type word9
#define DROPIN_WORDS_10(type) DROPIN_WORDS_9(type), type word10
#define DROPIN_WORDS_11(type) DROPIN_WORDS_10(type), type word11
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
