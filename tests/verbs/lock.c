/* The endpoint's lock excludes, while the favour passes among threads and a visitor keeps interrupting. */
#include "bcol/verbs/lock.h"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WORKERS = 3, BURSTS = 40, LONGEST_BURST = 100000 };

static struct verbs_lock lock = {.mutex = PTHREAD_MUTEX_INITIALIZER};
static volatile size_t count;
static size_t favoured; /* both are guarded by the lock */
static atomic_size_t expected, working = WORKERS;

static void count_once(void)
{
    verbs_lock(&lock);
    count = count + 1;
    favoured += lock.holder != NULL;
    verbs_unlock(&lock);
}

static void *work(void *arg)
{
    for (int burst = 0; burst < BURSTS; burst++) {
        size_t len = (size_t)rand_r(arg) % LONGEST_BURST;
        for (size_t i = 0; i < len; i++)
            count_once();
        expected += len;
        usleep((unsigned)rand_r(arg) % 5000);
    }
    working--;
    return NULL;
}

int main(void)
{
    pthread_t threads[WORKERS];
    unsigned seeds[WORKERS] = {1, 2, 3};
    verbs_lock(&lock);
    bcol_verbs_lock_visit(&lock);
    verbs_unlock(&lock);
    for (int i = 0; i < WORKERS; i++)
        if (pthread_create(&threads[i], NULL, work, &seeds[i]) != 0)
            return 1;
    for (; working > 0; expected++) {
        count_once();
        usleep(50);
    }
    for (int i = 0; i < WORKERS; i++)
        pthread_join(threads[i], NULL);
    printf("counted %zu of %zu, %zu of them as the favourite\n", count, (size_t)expected, favoured);
    return count != expected || favoured == 0;
}
