// Runs a layer's experts. The tokens are grouped by expert, so that its weights are read once for all of them.
//
// Each choice of an expert for a row gets a *slot*: a row of its own in the scratch matrices. An expert's slots are
// consecutive. Threads share the panels of all the chosen experts in one loop, so one token keeps them as busy as many.
// A row's result depends on no other row, and its experts are summed in the order of its choices.
#include "experts.h"

#include "panel.h"

EXPORT_SIZE(Experts);
EXPORT_SIZE(Choices);

// Consecutive slots of one expert, at most `block_rows` of them.
typedef struct {
    int64_t expert;
    int64_t first;
    int64_t rows;
} Group;

// One call's arguments, and its parts of the workspace.
typedef struct {
    const Experts *experts;
    const Choices *choices;
    int64_t size, width;  // Of a row of x, and of an expert's activations.
    int64_t passes;
    // How many groups there can be. Every thread must count the same tasks, even one that comes so late that the
    // workspace holds another layer's groups. So this depends on no choice, and the first groups may be empty.
    int64_t group_count;
    float *vectors;      // As [slot][size]: the expert's input, and later its output.
    float *activations;  // As [slot][width].
    char *prepared;      // For each slot, room for `passes` times `prepared_bytes`.
    Group *groups;
    int64_t *slot_of;  // For each choice, its slot, or -1 if it is skipped.
    int64_t *row_of;   // For each slot, its row of x.
} Job;

// Gives each slot `bytes` of the workspace, and advances `used`, which counts the bytes for one slot.
static void *take_room(const Workspace *workspace, int64_t slots, int64_t *used, int64_t bytes) {
    void *start = workspace->prepared + slots * *used;
    *used += round_up(bytes, CACHE_LINE);
    return start;
}

// Returns how many bytes each slot takes.
static int64_t divide_workspace(Job *job, const Workspace *workspace, int64_t slots) {
    int64_t used = 0;
    job->size = job->experts->down->outputs, job->width = job->experts->down->inputs, job->passes = workspace->passes;
    job->vectors = take_room(workspace, slots, &used, job->size * sizeof(float));
    job->activations = take_room(workspace, slots, &used, job->width * sizeof(float));
    job->prepared = take_room(workspace, slots, &used, job->passes * job->experts->prepared_bytes);
    job->groups = take_room(workspace, slots, &used, sizeof(Group));
    job->slot_of = take_room(workspace, slots, &used, sizeof(int64_t));
    job->row_of = take_room(workspace, slots, &used, sizeof(int64_t));
    return used;
}

// A counting sort of the choices, which fills `groups`, `slot_of` and `row_of`.
static void group_by_expert(const Job *job) {
    const int64_t *chosen = job->choices->experts, count = job->experts->count, top_k = job->choices->top_k;
    int64_t choices = job->choices->rows * top_k, most_rows = block_rows(job->experts->gate_up), next_slot[count];
    memset(next_slot, 0, sizeof next_slot);
    for (int64_t choice = 0; choice < choices; choice++)
        if ((uint64_t)chosen[choice] < (uint64_t)count) next_slot[chosen[choice]]++;

    // The empty groups come first, because a loop's last tasks are those that even out the threads' shares.
    Group *group = job->groups + job->group_count;
    for (int64_t expert = 0; expert < count; expert++) group -= ceil_div(next_slot[expert], most_rows);
    memset(job->groups, 0, (group - job->groups) * sizeof *group);
    for (int64_t expert = 0, slot = 0; expert < count; expert++) {
        int64_t stop = slot + next_slot[expert];
        next_slot[expert] = slot;
        for (int64_t left = ceil_div(stop - slot, most_rows); left; left--, slot += group++->rows)
            *group = (Group){.expert = expert, .first = slot, .rows = ceil_div(stop - slot, left)};
    }
    for (int64_t choice = 0; choice < choices; choice++) {
        int64_t slot = (uint64_t)chosen[choice] < (uint64_t)count ? next_slot[chosen[choice]]++ : -1;
        job->slot_of[choice] = slot;
        if (slot >= 0) job->row_of[slot] = choice / top_k;
    }
}

static Workspace workspace_of(const Job *job, const Group *group) {
    return (Workspace){job->prepared + group->first * job->passes * job->experts->prepared_bytes, job->passes};
}

static void gather_inputs(const Job *job, const Group *group, const float *x) {
    const Linear *gate_up = job->experts->gate_up + group->expert;
    Workspace workspace = workspace_of(job, group);
    for (int64_t row = 0, slot = group->first; row < group->rows; row++, slot++) {
        const float *input = x + job->row_of[slot] * job->size;
        if (reads_x(gate_up)) memcpy(job->vectors + slot * job->size, input, job->size * sizeof(float));
        else prepare_row(gate_up, input, &workspace, row);
    }
}

static void prepare_activations(const Job *job, const Group *group) {
    Workspace workspace = workspace_of(job, group);
    for (int64_t row = 0, slot = group->first; row < group->rows; row++, slot++)
        prepare_row(job->experts->down + group->expert, job->activations + slot * job->width, &workspace, row);
}

// Multiplies each group's slots of x by its expert's layer in `linears`.
static void team_multiply_groups(Team *team, const Job *job, const Linear *linears, const float *x, float *y) {
    int64_t bundles = bundle_count(linears);
    SHARED(team, task, job->group_count * bundles, bundles) {
        const Group *group = job->groups + task / bundles;
        if (!group->rows) continue;
        Workspace workspace = workspace_of(job, group);
        Output output = {.y = y + group->first * linears->outputs, .width = linears->outputs};
        multiply_bundle(linears + group->expert, task % bundles, x + group->first * linears->inputs, group->rows,
                        &workspace, output);
    }
}

static void sum_outputs(const Job *job, int64_t row, const float *add, float *y) {
    int64_t top_k = job->choices->top_k, size = job->size;
    for (int64_t column = 0; column < size; column += LANES) {
        vec sum = {0};
        for (int64_t choice = row * top_k; choice < (row + 1) * top_k; choice++) {
            int64_t slot = job->slot_of[choice];
            if (slot >= 0)
                sum += load_partial(job->vectors + slot * size + column, size - column) * job->choices->weights[choice];
        }
        if (add) sum += load_partial(add + row * size + column, size - column);
        store_partial(y + row * size + column, sum, size - column);
    }
}

void team_experts(Team *team, const Experts *experts, const Choices *choices, const float *x,
                  const Workspace *workspace, const float *add, float *y) {
    int64_t slots = choices->rows * choices->top_k;
    int64_t groups = min64(slots, experts->count + slots / block_rows(experts->gate_up));
    if (!choices->rows) return;
    Job job = {.experts = experts, .choices = choices, .group_count = groups};
    divide_workspace(&job, workspace, slots);

    SHARED(team, task, 1, 1) group_by_expert(&job);
    SHARED(team, group, groups, 1) gather_inputs(&job, job.groups + group, x);
    team_multiply_groups(team, &job, experts->gate_up, job.vectors, job.activations);
    if (experts->prepared_bytes) SHARED(team, group, groups, 1) prepare_activations(&job, job.groups + group);
    team_multiply_groups(team, &job, experts->down, job.activations, job.vectors);
    SHARED(team, row, choices->rows, choices->rows) sum_outputs(&job, row, add, y);
}

EXPORT int64_t experts_row_bytes(const Experts *experts, int64_t top_k) {
    return top_k * divide_workspace(&(Job){.experts = experts}, &(Workspace){.passes = 1}, 0);
}

EXPORT void run_experts(const Experts *experts, const Choices *choices, const float *x, const Workspace *workspace,
                        float *y) {
    WITH_TEAM(team_experts(team, experts, choices, x, workspace, NULL, y));
}
