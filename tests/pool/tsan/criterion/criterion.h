/* Criterion cannot start under ThreadSanitizer, which owns the addresses that it maps. This is the part of its
 * interface that the pool's tests use, so that the same tests run there. Suites' settings are ignored. */
#ifndef POOL_TSAN_CRITERION_H
#define POOL_TSAN_CRITERION_H

#include <stdio.h>
#include <string.h>

struct test_case {
    const char *name;
    void (*run)(void);
    struct test_case *next;
};

void add_test_case(struct test_case *test);
__attribute__((noreturn)) void end_test_case(const char *file, int line, int status);

enum { TEST_FAILED = 1, TEST_SKIPPED = 77 };

#define TestSuite(...) struct test_case
#define Test(...) DEFINE_TEST(__VA_ARGS__, )
#define DEFINE_TEST(suite, title, ...)                                                                                 \
    static void suite##_##title(void);                                                                                 \
    __attribute__((constructor)) static void add_##suite##_##title(void)                                               \
    {                                                                                                                  \
        static struct test_case test = {.name = #suite "::" #title, .run = suite##_##title};                           \
        add_test_case(&test);                                                                                          \
    }                                                                                                                  \
    static void suite##_##title(void)

#define cr_skip_test(...) (fprintf(stderr, "[SKIP] " __VA_ARGS__), end_test_case(__FILE__, __LINE__, TEST_SKIPPED))
#define cr_assert_fail(...) end_test_case(__FILE__, __LINE__, TEST_FAILED)
#define cr_assert_str_eq(left, right) (strcmp(left, right) == 0 ? (void)0 : cr_assert_fail())

#endif
