/* Not OpenMP, for two reasons. Its barrier waits for every thread, even one that has lost its core
 * to the event loop; here a member that is late just gets no task. And libgomp all but stops
 * spinning once any other thread in the process has used it, which costs a wake-up per call. */
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

/* Longer than the pause between two kernels of a step, so members sleep only between steps. */
#define SPIN_NS 100000

typedef struct {
    team *team;
    int rank;
    pthread_t thread;
    pthread_cond_t wake;
    atomic_int asleep;
} member;

struct team {
    task_fn fn;
    const void *args;
    long count;
    atomic_long unclaimed, unfinished;
    atomic_int active, stopping;
    pthread_mutex_t lock;
    int size;
    member members[];
};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static long long now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* The call is read only after a task is claimed, and cannot end before that task does. */
static void work(team *t) {
    long left = t->unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&t->unclaimed, &left, left - 1)) continue;
        t->fn(t->args, t->count - left);
        t->unfinished--;
        left = t->unclaimed;
    }
}

static int wanted(member *m) {
    team *t = m->team;
    return t->stopping || (t->unclaimed > 0 && m->rank < t->active);
}

static void *serve(void *arg) {
    member *m = arg;
    team *t = m->team;
    while (!t->stopping) {
        for (long long until = now_ns() + SPIN_NS; !wanted(m) && now_ns() < until;) relax();
        if (!wanted(m)) {
            /* We set `asleep` and then look for work; the caller posts work and then looks at
             * `asleep`. So at least one of us sees the other. */
            pthread_mutex_lock(&t->lock);
            m->asleep = 1;
            if (!wanted(m)) pthread_cond_wait(&m->wake, &t->lock);
            m->asleep = 0;
            pthread_mutex_unlock(&t->lock);
        }
        if (m->rank < t->active) work(t);
    }
    return NULL;
}

static void wake(team *t, int members) {
    for (int rank = 1; rank < members; rank++) {
        member *m = &t->members[rank];
        if (!m->asleep || !atomic_exchange(&m->asleep, 0)) continue;
        pthread_mutex_lock(&t->lock);
        pthread_cond_signal(&m->wake);
        pthread_mutex_unlock(&t->lock);
    }
}

team *team_start(int size) {
    team *t = calloc(1, sizeof(team) + size * sizeof(member));
    if (!t) return NULL;
    pthread_mutex_init(&t->lock, NULL);
    t->active = size;
    for (t->size = 1; t->size < size; t->size++) {
        member *m = &t->members[t->size];
        m->team = t;
        m->rank = t->size;
        pthread_cond_init(&m->wake, NULL);
        if (pthread_create(&m->thread, NULL, serve, m)) {
            team_stop(t);
            return NULL;
        }
    }
    return t;
}

void team_stop(team *t) {
    t->stopping = 1;
    wake(t, t->size);
    for (int rank = 1; rank < t->size; rank++) {
        pthread_join(t->members[rank].thread, NULL);
        pthread_cond_destroy(&t->members[rank].wake);
    }
    pthread_mutex_destroy(&t->lock);
    free(t);
}

void team_limit(team *t, int active) { t->active = active < 1 ? 1 : active < t->size ? active : t->size; }

int team_active(team *t) { return t->active; }

void team_run(team *t, task_fn fn, const void *args, long count) {
    if (count == 1) {
        fn(args, 0);
        return;
    }
    t->fn = fn;
    t->args = args;
    t->count = count;
    t->unfinished = count;
    t->unclaimed = count;
    wake(t, count < t->active ? (int)count : t->active);
    work(t);
    /* Yield in the end: the member that holds the last task may be waiting for this very core. */
    for (long spins = 0; t->unfinished > 0; spins++) spins < 1000 ? relax() : (void)sched_yield();
}
