/* Adds each row's own LoRA adapter to a matmul's output. Only the adapters of these rows are read,
 * and the call is the same whichever they are, so one tape serves every mix of them. */
#pragma once
#include "linear.h"

#define LORA_WINDOW 48 /* Among this many adjacent rows, those of one adapter form a group. */

/* The rows of group g are `rows[starts[g]]` and those after it, up to the next group's. */
typedef struct {
    const lora_call *call;
    const int32_t *rows, *starts;
} lora_groups;

INLINE const lora_weights *find_lora(const lora_call *c, long number) {
    for (long i = 0; i < c->count; i++)
        if (c->table[i].number == number) return c->table + i;
    return NULL;
}

/* A matmul on the calling thread alone, as an adapter's is too small to share. */
INLINE void linear_alone(linear_call *c) {
    const task_fn task = c->kind == FP32 ? linear_fp32 : c->kind == BF16 ? linear_bf16 : linear_fp16;
    c->threads = 1;
    for (long tile = 0; tile < CEIL_DIV(c->rows, TILE_ROWS); tile++) tile_task(c, tile);
    for (long i = 0; i < CEIL_DIV(c->rows, TASK_ROWS) * panel_groups(c); i++) task(c, i);
}

KERNEL void lora_task(const void *args, long group) {
    const lora_groups *groups = args;
    const lora_call *c = groups->call;
    const long start = groups->starts[group], count = groups->starts[group + 1] - start, n = c->n, k = c->k;
    const int32_t *rows = groups->rows + start;
    const lora_weights *w = find_lora(c, c->adapters[rows[0]]);
    float *tiles = c->scratch + start * 4 * c->span, *channels = tiles + count * c->span;
    float *inputs = channels + count * c->span, *outputs = inputs + count * c->span;

    /* Adjacent rows, such as a prefill's, are used where they lie. */
    const int adjacent = rows[count - 1] - rows[0] == count - 1;
    for (long r = 0; !adjacent && r < count; r++) memcpy(inputs + r * k, c->x + rows[r] * k, k * sizeof(float));
    linear_alone(&(linear_call){.out = channels, .x = adjacent ? c->x + rows[0] * k : inputs, .w = w->down,
                                .tiles = tiles, .rows = count, .n = w->channels, .k = k, .kind = w->down_kind});
    linear_alone(&(linear_call){.out = adjacent ? c->out + rows[0] * n : outputs, .x = channels, .w = w->up,
                                .tiles = tiles, .rows = count, .n = n, .k = w->channels, .kind = w->up_kind,
                                .accumulate = adjacent, .bands = w->bands});
    for (long r = 0; !adjacent && r < count; r++)
        for (long i = 0; i < n; i++) c->out[rows[r] * n + i] += outputs[r * n + i];
}

KERNEL void lora(team *t, const lora_call *c) {
    int32_t *rows = (int32_t *)(c->scratch + c->rows * 4 * c->span), *starts = rows + c->rows;
    long groups = 0, grouped = 0;
    for (long first = 0; first < c->rows; first += LORA_WINDOW) {
        const long end = MIN(first + LORA_WINDOW, c->rows);
        char seen[LORA_WINDOW] = {0};
        for (long row = first; row < end; row++) {
            if (seen[row - first]) continue;
            const int32_t number = c->adapters[row];
            const int has_weights = number && find_lora(c, number);
            if (has_weights) starts[groups++] = grouped;
            for (long other = row; other < end; other++) {
                if (c->adapters[other] != number) continue;
                seen[other - first] = 1;
                if (has_weights) rows[grouped++] = other;
            }
        }
    }
    starts[groups] = grouped;
    if (groups) team_run(t, lora_task, &(lora_groups){c, rows, starts}, groups);
}
