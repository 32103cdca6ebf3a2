// A mixture of experts: gated MLPs, of which a router chooses a few for each token.
#pragma once

#include "kernels.h"

// One layer's experts. They have the same sizes, and each may have its own format.
typedef struct {
    const Linear *gate_up;   // For each expert, gate_proj and up_proj as one gated layer.
    const Linear *down;      // For each expert, down_proj.
    int64_t count;           // The length of both.
    int64_t prepared_bytes;  // The largest `prepared_bytes` among them all.
} Experts;

// Which experts each row of x goes to.
typedef struct {
    int64_t *experts;  // As [row][top_k]. A number that is no expert's is skipped.
    float *weights;    // As [row][top_k]: what multiplies that expert's output.
    int64_t rows;
    int64_t top_k;
} Choices;

// Chooses the experts with the largest logits, and weighs them by a softmax.
typedef struct {
    const Linear *linear;  // Gives a logit for each expert. Its weights are plain floats, so it needs no workspace.
    // NULL, or `top_k` experts for each row that win any close contest. The check at load names the reference's, since
    // rounding can tip such a contest either way.
    const int64_t *favoured;
    int64_t top_k;
    int64_t normalizes;  // If not 0, the softmax is over the chosen experts alone.
} Router;

// Fills `choices`. `logits` is scratch, as [row][expert].
void team_choose(Team *team, const Router *router, const float *x, float *logits, const Choices *choices);

// y = add + the weighted sum of each row's experts. `add` may be NULL, or y itself. The workspace needs room for
// `passes` times `experts_row_bytes`, for each row.
void team_experts(Team *team, const Experts *experts, const Choices *choices, const float *x,
                  const Workspace *workspace, const float *add, float *y);
