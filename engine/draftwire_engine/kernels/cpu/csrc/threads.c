/* Runs tasks on torch's thread pool, so that the process has one pool and one thread setting. */
#include <stdatomic.h>

#include "kernels.h"

static torch_parallel_for_fn parallel_for;
static torch_get_num_threads_fn get_num_threads;

void use_torch_threads(torch_parallel_for_fn run, torch_get_num_threads_fn count) {
    parallel_for = run;
    get_num_threads = count;
}

int64_t thread_count(void) {
    uint32_t count = 1;
    get_num_threads(&count);
    return count;
}

struct queue {
    void (*task)(void *, int64_t);
    void *job;
    int64_t count, grain;
    _Atomic int64_t next;
};

/* torch deals out equal ranges. A shared counter keeps a slowed thread from holding up the rest. */
static void drain(int64_t begin, int64_t end, void *context) {
    (void)begin, (void)end;
    struct queue *queue = context;
    for (int64_t first; (first = atomic_fetch_add(&queue->next, queue->grain)) < queue->count;)
        for (int64_t i = first; i < min64(first + queue->grain, queue->count); i++)
            queue->task(queue->job, i);
}

void run_tasks(void (*task)(void *, int64_t), void *job, int64_t count, int64_t grain) {
    struct queue queue = {task, job, count, max64(grain, 1), 0};
    if (count <= queue.grain)
        drain(0, 1, &queue);
    else
        parallel_for(0, ceil_div(count, queue.grain), 1, drain, &queue);
}
