/* The parts of rows.cl's chain that choose a row's experts and add up their results. */

/* What experts are chosen by: the logit or, with a bias, its sigmoid plus that. */
INLINE float score_of(float logit, global const float *bias, int expert) {
    return bias && logit != -INFINITY ? silu_ratio(logit) + bias[expert] : logit;
}

/* A NaN counts as the largest. */
INLINE bool goes_before(float other, bool wins_a_tie, float own) {
    if (isnan(own)) return isnan(other) && wins_a_tie;
    return isnan(other) || other > own || (other == own && wins_a_tie);
}

/* The three phases that turn n logits into weights, which are 0 for all but the `count` best.
 * Each item finds its own expert's rank. Of equal scores the larger logit goes first, and then the
 * earlier. Until the last phase, a minus marks those not chosen. */
INLINE void choose_part(int phase, global const float *logits, global const float *bias, float eps,
                        global float *out, int n, int count, bool among_chosen, int item,
                        local float *total) {
    if (phase == 0) {
        for (int i = item; i < n; i += ITEMS) {
            float top = logits[0], own = logits[i], score = score_of(own, bias, i);
            int rank = 0;
            UNROLL_FOUR for (int j = 0; j < n; j++) {
                bool wins_a_tie = goes_before(logits[j], j < i, own);
                top = vmax(logits[j], top);
                rank += goes_before(score_of(logits[j], bias, j), wins_a_tie, score);
            }
            float share = bias ? silu_ratio(own) : vexp(own - top);
            if (among_chosen && rank >= count) share = 0;
            out[i] = as_float((as_uint(share) & 0x7FFFFFFFu) | (uint)(rank >= count) << 31);
        }
    } else if (phase == 1) {
        if (item == 0 && n > 0) {
            float sum = 0;
            UNROLL_FOUR for (int i = 0; i < n; i++) sum += fabs(out[i]);
            *total = sum + eps;
        }
    } else {
        for (int i = item; i < n; i += ITEMS) out[i] = as_int(out[i]) < 0 ? 0 : out[i] / *total;
    }
}

/* For each of the row's pairs, in the order of the experts: out = fma(weight, x[pair], out). */
INLINE void combine_row(global Table *table, long row, global const float *x, global float *out,
                        int width, int first, int end, int item) {
    global const int *own = pairs_of_row(table, row);
    global const Pair *pairs = pairs_of(table);
    bool overflowed = table->n_pairs < 0;
    int count = overflowed ? 0 : own[0];
    for (int i = first + item; i < end; i += ITEMS) {
        float sum = overflowed ? NAN : 0;
        UNROLL_FOUR for (int k = 1; k <= count; k++)
            sum = fma(pairs[own[k]].weight, x[(long)own[k] * width + i], sum);
        out[i] = sum;
    }
}
