/* Runs each test in a process of its own. */
#include "tests/pool/tsan/criterion/criterion.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TEST_SECONDS = 200 };

static struct test_case *tests;

const char *__tsan_default_options(void)
{
    return "atexit_sleep_ms=0";
}

void add_test_case(struct test_case *test)
{
    test->next = tests;
    tests = test;
}

void end_test_case(const char *file, int line, int status)
{
    fprintf(stderr, "\nthe test ended at %s:%d\n", file, line);
    _exit(status);
}

int main(void)
{
    int failed = 0;
    for (const struct test_case *test = tests; test; test = test->next) {
        int outcome = -1;
        pid_t child = fork();
        if (child == 0) {
            alarm(TEST_SECONDS);
            test->run();
            exit(EXIT_SUCCESS);
        }
        waitpid(child, &outcome, 0);
        int skipped = WIFEXITED(outcome) && WEXITSTATUS(outcome) == TEST_SKIPPED;
        fprintf(stderr, "[%s] %s\n", outcome == 0 ? "PASS" : skipped ? "SKIP" : "FAIL", test->name);
        failed += outcome != 0 && !skipped;
    }
    return failed > 0 || !tests;
}
