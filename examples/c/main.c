/* Feeds numbers from standard input to the model that export.py wrote, one step at a time. */
#include <stdio.h>
#include <stdlib.h>

#include "mean.h"

int main(void) {
    void *state = malloc(mean_state_bytes()), *scratch = malloc(mean_step_scratch_bytes());
    float x[mean_X_SIZE], y[mean_Y_SIZE];
    if (!state || !scratch) return 1;

    mean_reset(state);
    while (scanf("%f", x) == 1) {
        if (mean_step(x, y, state, scratch) != 0) return 1;
        printf("%.7f\n", y[0]);
    }
    free(state);
    free(scratch);
    return 0;
}
