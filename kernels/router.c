// The router of a mixture of experts, for the fused route.
#include <math.h>

#include "experts.h"

EXPORT_SIZE(Router);

#define FAVOUR 0.1f  // The head start of a favoured expert, as a share of the range of the row's logits.

// Writes the indexes of the `top_k` largest scores, the largest first. They are valid even if a score is NaN.
static void find_largest(const float *scores, int64_t count, int64_t top_k, int64_t *largest) {
    for (int64_t index = 0; index < count; index++) {
        int64_t place = min64(index, top_k);
        for (; place > 0 && scores[index] > scores[largest[place - 1]]; place--)
            if (place < top_k) largest[place] = largest[place - 1];
        if (place < top_k) largest[place] = index;
    }
}

static void choose_for_row(const Router *router, const float *logits, int64_t row, const Choices *choices) {
    int64_t count = router->linear->outputs, top_k = router->top_k, *chosen = choices->experts + row * top_k;
    float scores[count], least = INFINITY, most = -INFINITY;
    for (int64_t expert = 0; expert < count; expert++) {
        float logit = scores[expert] = logits[expert];
        least = logit < least ? logit : least, most = logit > most ? logit : most;
    }
    if (router->favoured)
        for (int64_t k = 0; k < top_k; k++) scores[router->favoured[row * top_k + k]] += FAVOUR * (most - least);
    find_largest(scores, count, top_k, chosen);

    float total = 0;
    if (router->normalizes) for (int64_t k = 0; k < top_k; k++) total += expf(logits[chosen[k]] - most);
    else for (int64_t expert = 0; expert < count; expert++) total += expf(logits[expert] - most);
    for (int64_t k = 0; k < top_k; k++) choices->weights[row * top_k + k] = expf(logits[chosen[k]] - most) / total;
}

void team_choose(Team *team, const Router *router, const float *x, float *logits, const Choices *choices) {
    int64_t count = router->linear->outputs;
    team_multiply(team, router->linear, x, choices->rows, NULL, (Output){.y = logits, .width = count});
    SHARED(team, row, choices->rows, choices->rows) choose_for_row(router, logits + row * count, row, choices);
}
