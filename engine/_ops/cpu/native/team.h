/* A team of threads that shares out the numbered tasks of one kernel call. */
#pragma once

typedef void (*task_fn)(const void *args, long task);
typedef struct team team;

/* `size` counts the caller, which works too. NULL if the threads cannot be started. */
team *team_start(int size);
void team_stop(team *t);
/* Let only the first `active` members work, leaving the other cores to someone else. */
void team_limit(team *t, int active);
int team_active(team *t);
/* Run tasks 0..count-1 and return when all are done. One caller at a time. */
void team_run(team *t, task_fn fn, const void *args, long count);
