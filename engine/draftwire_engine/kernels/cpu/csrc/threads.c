/* A pool of threads without a barrier.
 *
 * OpenMP ends each parallel region by waiting for every thread, so one busy core costs every small
 * op a time slice. Here the caller waits only for tasks that another thread has begun.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

/* A thread spins through the gaps within a pass. Any longer would take cores from the other
 * worker. */
#define SPIN_NANOSECONDS 200000
#define MAX_RANGES 128

static struct {
    pthread_mutex_t in_use, sleep_lock;
    pthread_cond_t has_work, is_done;
    int64_t workers;
    void (*task)(void *, int64_t);
    void *job;
    int64_t count, grain, chunks, ranges;
    _Atomic int64_t next_in_range[MAX_RANGES];
    /* A thread reads the fields above only after it has claimed a chunk, which keeps them valid. */
    _Alignas(64) _Atomic int64_t unclaimed;
    _Alignas(64) _Atomic int64_t unfinished;
    _Atomic int64_t sleepers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
          PTHREAD_COND_INITIALIZER};

static _Atomic int64_t threads = 1;

void set_thread_count(int64_t count) { threads = count; }
int64_t thread_count(void) { return threads; }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static bool has_work(void) { return pool.unclaimed > 0; }
static bool is_done(void) { return pool.unfinished == 0; }

/* Yields as it spins: on a shared core it is then preempted between tasks, not within one. */
static void wait_until(bool (*holds)(void), pthread_cond_t *change) {
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < end; sched_yield())
        if (holds()) return;
    pthread_mutex_lock(&pool.sleep_lock);
    pool.sleepers++;
    if (!holds()) pthread_cond_wait(change, &pool.sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep_lock);
}

static void wake(pthread_cond_t *change) {
    if (!pool.sleepers) return;
    pthread_mutex_lock(&pool.sleep_lock);
    pthread_mutex_unlock(&pool.sleep_lock);
    pthread_cond_broadcast(change);
}

static int64_t range_start(int64_t range) { return range * pool.chunks / pool.ranges; }

/* A thread takes consecutive chunks of its own range, so that its prefetches lead into its next
 * chunk, and then helps with the other ranges. Each successful claim is sure to find a chunk. */
static int64_t take_chunk(int64_t thread) {
    for (int64_t range = thread % pool.ranges;; range = (range + 1) % pool.ranges) {
        int64_t chunk = pool.next_in_range[range]++;
        if (chunk < range_start(range + 1)) return chunk;
    }
}

static void drain(int64_t thread) {
    while (has_work() && pool.unclaimed-- > 0) {
        int64_t first = take_chunk(thread) * pool.grain, end = min64(first + pool.grain, pool.count);
        for (int64_t i = first; i < end; i++) pool.task(pool.job, i);
        if (--pool.unfinished == 0) wake(&pool.is_done);
    }
}

static void *work(void *number) {
    for (;;) {
        if ((intptr_t)number < threads) drain((intptr_t)number);
        wait_until(has_work, &pool.has_work);
    }
    return NULL;
}

/* A forked child has none of the workers, and their locks may be in any state. */
static void forget_workers(void) {
    pool.in_use = pool.sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool.has_work = pool.is_done = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool.workers = pool.unclaimed = pool.sleepers = 0;
}

/* Signals stay with Python's threads. If a thread cannot start, the others do its share. */
static void start_workers(void) {
    static bool watches_forks;
    if (!watches_forks) watches_forks = !pthread_atfork(NULL, NULL, forget_workers);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers + 1 < threads;)
        if (!pthread_create(&thread, NULL, work, (void *)(intptr_t)++pool.workers))
            pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void run_tasks(void (*task)(void *, int64_t), void *job, int64_t count, int64_t grain) {
    grain = max64(grain, 1);
    if (count <= grain || threads == 1 || pthread_mutex_trylock(&pool.in_use)) {
        for (int64_t i = 0; i < count; i++) task(job, i);
        return;
    }
    if (pool.workers + 1 < threads) start_workers();
    pool.task = task, pool.job = job, pool.count = count, pool.grain = grain;
    pool.unfinished = pool.chunks = ceil_div(count, grain);
    pool.ranges = min64(min64(threads, pool.chunks), MAX_RANGES);
    for (int64_t range = 0; range < pool.ranges; range++) pool.next_in_range[range] = range_start(range);
    pool.unclaimed = pool.chunks;
    wake(&pool.has_work);
    drain(0);
    while (!is_done()) wait_until(is_done, &pool.is_done);
    pthread_mutex_unlock(&pool.in_use);
}
