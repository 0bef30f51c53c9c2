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
#define DROPIN_WORDS_12(type) DROPIN_WORDS_11(type), type word12
/* NOLINTEND(bugprone-macro-parentheses) */

/* Begins the definition of a function and its P form, under another name in C, where mpi.h has given them types. */
#define DROPIN_DEFINE_WORDS(symbol, arity)                                                                             \
    LMI_SHARED int dropin_P##symbol(DROPIN_WORDS(arity, uintptr_t)) __asm__("P" #symbol);                              \
    LMI_SHARED __typeof__(dropin_P##symbol) dropin_##symbol __asm__(#symbol) __attribute__((alias("P" #symbol)));      \
    int dropin_P##symbol(DROPIN_WORDS(arity, uintptr_t))

/* The host's P form of a function that takes `arity` words and then perhaps other types. */
#define DROPIN_HOST_WORDS(symbol, arity, ...)                                                                          \
    ((int (*)(DROPIN_WORDS(arity, uintptr_t), ##__VA_ARGS__))DROPIN_HOST_SYMBOL("P" #symbol))

#endif
