// Attention beside int8 layers: in 16-bit integers over a whole sequence, and in floats over an fp16 cache.

// [batch, heads, positions, width], with the last axis contiguous. Strides are in bytes.
typedef struct {
    const char *data;
    int64_t batch, head, position;
} View;

typedef struct {
    Pool pool;
    int64_t batch, heads, kv_heads, queries, keys, width;
    View q, k, v, mask;  // The mask has a byte for each key, and may have no data.
    float *out;          // [batch, queries, heads, width]
} Attention;

INLINE const void *row_of(View view, int64_t batch, int64_t head, int64_t position) {
    return view.data ? view.data + batch * view.batch + head * view.head + position * view.position : NULL;
}

INLINE float *out_row(const Attention *job, int64_t batch, int64_t head, int64_t query) {
    return job->out + ((batch * job->queries + query) * job->heads + head) * job->width;
}

// One query of the heads that share a key. For the usual `width` it is compiled apart, so that the loops unroll.
INLINE void attend_at_width(const Attention job, int64_t index, float *scores, int64_t width) {
    int64_t group = job.heads / job.kv_heads, own = index % job.kv_heads, query = index / job.kv_heads % job.queries;
    int64_t batch = index / job.kv_heads / job.queries, count = padded(job.keys, LANES);
    const uint8_t *mask = row_of(job.mask, batch, 0, query);
    const char *keys = row_of(job.k, batch, own, 0), *values = row_of(job.v, batch, own, 0);
    for (int64_t head = own * group; head < (own + 1) * group; head++) {
        const float *q = row_of(job.q, batch, head, query);
        float top = -INFINITY, scale = M_LOG2E / sqrt(width);
        for (int64_t key = 0; key < count; key++) {
            scores[key] = -INFINITY;
            if (key >= job.keys || (mask && !mask[key])) continue;
            const int16_t *k = (const int16_t *)(keys + key * job.k.position);
            floats sum = {0};
            UNROLLED for (int64_t at = 0; at < width; at += LANES)
                sum += load(q + at, width - at) * from_halves(load_shorts(k + at, width - at));
            if (head == own * group)
                prefetch(k + 16 * width, 2 * width), prefetch(values + key * job.v.position, 2 * width);
            float score = scores[key] = total(sum) * scale;
            top = score > top ? score : top;
        }
        floats sum = {0};
        for (int64_t at = 0; at < count; at += LANES) {
            floats score = FLOATS(scores + at);
            sum += FLOATS(scores + at) = where(score == -INFINITY, all(0), power_of_two(score - top) + score * 0);
        }
        scale = total(sum) == 0 ? 0 : 1 / total(sum);  // A query that sees no key gets zeros.
        for (int64_t first = 0; first < width; first += 4 * LANES) {
            floats sums[4] = {0};
            for (int64_t key = 0; key < job.keys; key++) {
                const int16_t *v = (const int16_t *)(values + key * job.v.position) + first;
                if (scores[key] != 0) UNROLLED for (int at = 0; at < 4 * LANES; at += LANES)
                    if (first + at < width)
                        sums[at / LANES] += scores[key] * from_halves(load_shorts(v + at, width - first - at));
            }
            UNROLLED for (int at = 0; at < 4 * LANES; at += LANES)
                store(out_row(&job, batch, head, query) + first + at, sums[at / LANES] * scale, width - first - at);
        }
    }
}

static void attend_one(const void *given, int64_t index, void *scratch) {
    const Attention *job = given;
    if (job->width == 64) attend_at_width(*job, index, scratch, 64);
    else attend_at_width(*job, index, scratch, job->width);
}

int attend_cached(const Attention *job) {
    return run(&job->pool, attend_one, job->batch * job->queries * job->kv_heads, 4 * padded(job->keys, LANES));
}

// Each key and each value has a step of its own, so that no hidden position changes a result.
enum { LARGEST_VALUE = 2047, QUERIES_AT_ONCE = 12 * ROWS };

typedef struct {
    Attention job;
    int64_t length, width;  // Padded to whole panels.
    int32_t *heads;
} Rounded;

// Keys are in panels of PANEL positions, and values in panels of PANEL channels.
typedef struct {
    float *key_steps, *value_steps;
    int32_t *keys, *values;
} Head;

INLINE Head head_of(const Rounded *sizes, int64_t index) {
    int64_t length = sizes->length;
    int32_t *own = sizes->heads + index * length * (2 + sizes->width);
    return (Head){(float *)own, (float *)own + length, own + 2 * length, own + length * (2 + sizes->width / 2)};
}

// x [width], or zeros for none, to `limit` at most in `to` [padded width]. Gives the step.
INLINE float round_row(const Rounded *sizes, const float *x, float limit, float *room, int16_t *to) {
    for (int64_t at = 0; at < sizes->width; at += LANES)
        FLOATS(room + at) = x && at < sizes->job.width ? load(x + at, sizes->job.width - at) : all(0);
    float step = step_for(room, sizes->width, limit);
    for (int64_t at = 0; at < sizes->width; at += LANES)
        *(shorts *)(to + at) = to_shorts(nearest(FLOATS(room + at) * (1 / step)));
    return step;
}

// So that the product of a query and a key stays under 2^31.
INLINE float largest_key(int64_t width) { return least(46340 / sqrt(width), 32767); }

static void round_panel(const void *given, int64_t index, void *scratch) {
    const Rounded sizes = *(const Rounded *)given;
    const Attention *job = &sizes.job;
    int64_t own = index / (sizes.length / PANEL), first = index % (sizes.length / PANEL) * PANEL;
    int64_t batch = own / job->kv_heads, head = own % job->kv_heads, pairs = sizes.width / 2;
    Head to = head_of(&sizes, own);
    int16_t *row = (int16_t *)scratch + 2 * sizes.width;
    for (int64_t key = first; key < first + PANEL; key++) {
        prefetch(row_of(job->k, batch, head, key + 8), 4 * job->width);
        prefetch(row_of(job->v, batch, head, key + 8), 4 * job->width);
        const float *k = key < job->keys ? row_of(job->k, batch, head, key) : NULL;
        to.key_steps[key] = round_row(&sizes, k, largest_key(job->width), scratch, row);
        for (int64_t pair = 0; pair < pairs; pair++)
            to.keys[first * pairs + pair * PANEL + key - first] = ((int32_t *)row)[pair];
        float step = round_row(&sizes, k ? row_of(job->v, batch, head, key) : NULL, LARGEST_VALUE, scratch, row);
        to.value_steps[key] = step + to.key_steps[key] * 0;  // A key's NaN reaches the output this way.
        for (int64_t at = 0; at < sizes.width; at += LANES) {
            int32_t *pair = to.values + (at / PANEL * sizes.length / 2 + key / 2) * PANEL + at % PANEL;
            ints whole = __builtin_convertvector(*(shorts *)(row + at), ints);
            INTS(pair) = key % 2 ? INTS(pair) | whole << 16 : whole & 0xffff;
        }
    }
}

static __attribute__((noinline)) void multiply_shorts(const void *x, int64_t stride, const int32_t *panel,
                                                      int64_t depth, void *out, int64_t out_stride) {
    tile_of(ROWS, 1, x, stride, panel, depth, out, out_stride);
}

// From one query's integer scores to the integer shares of the values. Gives what one unit of their sum is worth.
INLINE float soften(Head head, float step, const uint8_t *mask, int64_t seen, float *scores, int16_t *shares) {
    int64_t count = padded(seen, LANES);
    floats tops = all(-INFINITY), sum = {0}, weighted = {0}, most = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        floats score = to_floats(INTS(scores + at)) * FLOATS(head.key_steps + at);
        if (at + LANES > seen) {
            ints sees = INTS(COUNTING) < (int32_t)(seen - at);
            for (int lane = 0; mask && at + lane < seen; lane++) sees[lane] = -mask[at + lane];
            score = where(sees, score, all(-INFINITY));
        } else if (mask) score = where(from_bytes(*(bytes *)(mask + at)) != 0, score, all(-INFINITY));
        tops = larger(tops, FLOATS(scores + at) = score);
    }
    float top = largest(tops);
    for (int64_t at = 0; at < count; at += LANES) {
        floats power = power_of_two((FLOATS(scores + at) - top) * step), share = power * FLOATS(head.value_steps + at);
        sum += power, weighted += share, most = larger(most, FLOATS(scores + at) = share);
    }
    // Rounding at most doubles a share, so the sums stay under 2^31.
    float unit = fmaxf(largest(most) / 32767, total(weighted) / (1 << 19));
    for (int64_t at = 0; at < count; at += LANES)
        *(shorts *)(shares + at) = to_shorts(nearest(FLOATS(scores + at) * (1 / unit)));
    return (top == -INFINITY ? 0 : unit / total(sum)) + (total(weighted) + step) * 0;
}

static void attend_block(const void *given, int64_t index, void *scratch) {
    const Rounded sizes = *(const Rounded *)given;
    const Attention *job = &sizes.job;
    int64_t blocks = parts(job->queries, QUERIES_AT_ONCE), begin = index % blocks * QUERIES_AT_ONCE;
    int64_t batch = index / blocks / job->heads, head = index / blocks % job->heads, pairs = sizes.width / 2;
    Head own = head_of(&sizes, index / blocks / (job->heads / job->kv_heads));
    int64_t stride = sizes.length + PANEL;  // Rows that are a power of two apart would share their place in the cache.
    float *scores = scratch, *room = scores + ROWS * stride, steps[ROWS];
    int16_t *shares = (int16_t *)(room + sizes.width), *q = shares + ROWS * stride;
    for (int64_t top = begin; top < least(begin + QUERIES_AT_ONCE, job->queries); top += ROWS) {
        int64_t rows = least(job->queries - top, ROWS), seen = 0;
        for (int row = 0; row < rows; row++) {
            const uint8_t *mask = row_of(job->mask, batch, 0, top + row);
            int64_t last = job->keys;
            while (mask && last > seen && !mask[last - 1]) last--;
            seen = last;
            const float *asked = row_of(job->q, batch, head, top + row);
            steps[row] = round_row(&sizes, asked, largest_key(job->width), room, q + row * sizes.width);
            prefetch(row_of(job->q, batch, head, top + row + ROWS), 4 * job->width);
        }
        for (int64_t first = 0; first < seen; first += PANEL)
            multiply_shorts(q, pairs, own.keys + first * pairs, parts(job->width, 2), scores + first, stride);
        for (int row = 0; row < rows; row++) {
            float step = steps[row] * M_LOG2E / sqrt(job->width);
            const uint8_t *mask = row_of(job->mask, batch, 0, top + row);
            steps[row] = soften(own, step, mask, seen, scores + row * stride, shares + row * stride);
        }
        for (int64_t first = 0; first < job->width; first += PANEL) {
            multiply_shorts(shares, stride / 2, own.values + first * sizes.length / 2, parts(seen, 2), scores, PANEL);
            for (int row = 0; row < rows; row++)
                for (int at = 0; at < PANEL; at += LANES) {
                    floats attended = to_floats(INTS(scores + row * PANEL + at)) * steps[row];
                    store(out_row(job, batch, head, top + row) + first + at, attended, job->width - first - at);
                }
        }
    }
}

int attend_rounded(const Attention *job) {
    int64_t length = padded(job->keys, PANEL), width = padded(job->width, PANEL), heads = job->batch * job->kv_heads;
    int64_t blocks = job->batch * job->heads * parts(job->queries, QUERIES_AT_ONCE);
    char *room = malloc(4 * heads * length * (2 + width) + 64);
    Rounded sizes = {*job, length, width, aligned(room)};
    int is_done = room && run(&sizes.job.pool, round_panel, heads * length / PANEL, 6 * width) &&
                  run(&sizes.job.pool, attend_block, blocks, 6 * ROWS * (length + PANEL + width));
    free(room);
    return is_done;
}
