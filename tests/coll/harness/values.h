/* Elements whose reduction has one right answer in any legal order, and that answer by scalar code. */
#ifndef HARNESS_VALUES_H
#define HARNESS_VALUES_H

#include "require.h"

struct element {
    lmcoll_type type;
    lmcoll_op op;
    size_t size;
    enum { BUILT_IN, USER_COMMUTATIVE, USER_ORDERED } kind;
};

struct element element_draw(uint64_t *seed, int ranks, size_t largest);

/* Makes a floating sum an average, and leaves any other alone. */
void element_average(struct element *element);

/* The element must outlive the operation. */
lmcoll_user_op element_user_op(const struct element *element);

/* Writes elements `first` to `first + count` of the reduction over ranks `from` to `to` (without `to`) of `ranks`.
 * One rank's input is the reduction over that rank alone. */
struct span {
    int from, to, ranks;
    size_t first, count;
};
void element_fill(const struct element *element, uint64_t seed, struct span span, uint8_t *out);

/* Seeded bytes, for data that is only moved. */
void bytes_fill(uint64_t seed, uint8_t *out, size_t len);

#endif
