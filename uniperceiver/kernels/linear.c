// A linear layer in int8, with the activation and the norm before it, and low-rank experts in fp32 beside it.

// Inputs and weights are mixed in runs of MIXED by a Hadamard matrix, which spreads an outlier over its run.
enum { MIXED = 64, BLOCK = 96, ROUNDED_AT_ONCE = 4, BASE = 1 << BITS };

// A weight is stored in panels of PANEL outputs. `words` holds four inputs for each output in turn.
typedef struct {
    float steps[PANEL], biases[PANEL];
    int32_t offsets[PANEL], words[];
} Panel;

INLINE int64_t panel_size(int64_t inputs) { return sizeof(Panel) + PANEL * padded(inputs, MIXED); }

int64_t packed_size(int64_t outputs, int64_t inputs) { return parts(outputs, PANEL) * panel_size(inputs); }

INLINE void mix(float *x, int64_t count) {
    for (float *end = x + count; x < end; x += MIXED) {
        floats run[MIXED / LANES];
        UNROLLED for (int v = 0; v < MIXED / LANES; v++) {
            run[v] = FLOATS(x + v * LANES);
            UNROLLED for (int distance = 1; distance < LANES; distance *= 2)
                run[v] = swapped(run[v], distance) + run[v] * where((INTS(COUNTING) & distance) == 0, all(1), all(-1));
        }
        UNROLLED for (int distance = 1; distance < MIXED / LANES; distance *= 2)
            UNROLLED for (int v = 0; v < MIXED / LANES; v++)
                if (v & distance) {
                    floats first = run[v - distance];
                    run[v - distance] = first + run[v], run[v] = first - run[v];
                }
        UNROLLED for (int v = 0; v < MIXED / LANES; v++) FLOATS(x + v * LANES) = run[v];
    }
}

typedef struct {
    Pool pool;
    int64_t outputs, inputs, is_bf16;
    const void *weight;
    const float *bias;
    char *packed;
} Pack;

static void pack_panel(const void *given, int64_t index, void *scratch) {
    const Pack job = *(const Pack *)given;
    int64_t width = padded(job.inputs, MIXED);
    Panel *panel = memset(job.packed + index * panel_size(width), 0, panel_size(width));
    float *x = scratch;
    for (int64_t column = 0, output = index * PANEL; column < PANEL && output < job.outputs; column++, output++) {
        memset(x, 0, 4 * width);
        if (!job.is_bf16) memcpy(x, (const float *)job.weight + output * job.inputs, 4 * job.inputs);
        for (int64_t at = 0; job.is_bf16 && at < job.inputs; at += LANES) {
            shorts upper = load_shorts((const int16_t *)job.weight + output * job.inputs + at, job.inputs - at);
            INTS(x + at) = __builtin_convertvector(upper, ints) << 16;
        }
        mix(x, width);
        float step = step_for(x, width, 127);
        ints sum = {0};
        for (int64_t at = 0; at < width; at += LANES) {
            ints whole = nearest(FLOATS(x + at) * (1 / step));
            bytes rounded = to_bytes(whole);
            UNROLLED for (int word = 0; word < LANES / 4; word++)
                memcpy(&panel->words[(at / 4 + word) * PANEL + column], (char *)&rounded + 4 * word, 4);
            sum += whole;
        }
        panel->steps[column] = step / MIXED, panel->biases[column] = job.bias ? job.bias[output] : 0;
        for (int lane = 0; lane < LANES; lane++) panel->offsets[column] += ZERO * sum[lane];
    }
}

int pack(const Pack *job) {
    return run(&job->pool, pack_panel, parts(job->outputs, PANEL), 4 * padded(job->inputs, MIXED));
}

typedef struct {
    Pool pool;
    int64_t rows, outputs, inputs, planes;  // An input is rounded to one byte or two, each in a row of its own.
    const char *packed;
    const float *x, *residual;
    float *y;
    double linear, cubic;  // The activation is x * sigmoid(linear * x + cubic * x^3), or none if `linear` is 0.
    int64_t is_gated;
    const float *norm_weight, *norm_bias;  // With no bias it is an RMS norm.
    double epsilon;
    int64_t rank, rows_per_mask;
    const float *a, *b;  // [rank, inputs] and [rank, outputs]
    const uint8_t *mask;
} Linear;

typedef struct {
    Linear job;
    uint8_t *rounded;
    float *steps, *inner;
} Product;

INLINE void activate(const Linear job, const float *from, float *x) {
    float linear = -M_LOG2E * job.linear, cubic = -M_LOG2E * job.cubic;
    for (int64_t at = 0; at < job.inputs; at += LANES) {
        floats value = load(from + at, job.inputs - at);
        if (linear) value /= 1 + power_of_two(smaller(value * (linear + cubic * value * value), all(64)));
        if (job.is_gated) value *= load(from + job.inputs + at, job.inputs - at);
        FLOATS(x + at) = value;
    }
}

INLINE void normalize(const Linear job, float *x) {
    floats sum = {0}, squares = {0};
    for (int64_t at = 0; job.norm_bias && at < job.inputs; at += LANES) sum += FLOATS(x + at);
    float mean = total(sum) / job.inputs;
    for (int64_t at = 0; at < job.inputs; at += LANES) {
        floats value = where(INTS(COUNTING) < (int32_t)(job.inputs - at), FLOATS(x + at) - mean, all(0));
        squares += value * value;
    }
    float scale = 1 / sqrtf(total(squares) / job.inputs + job.epsilon);
    for (int64_t at = 0; at < job.inputs; at += LANES) {
        floats value = (FLOATS(x + at) - mean) * scale * load(job.norm_weight + at, job.inputs - at);
        if (job.norm_bias) value += load(job.norm_bias + at, job.inputs - at);
        FLOATS(x + at) = value;
    }
}

INLINE float dot(const float *x, const float *other, int64_t count) {
    floats sums[4] = {0};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES)
        UNROLLED for (int v = 0; v < 4; v++) sums[v] += FLOATS(x + at + v * LANES) * FLOATS(other + at + v * LANES);
    for (; at < count; at += LANES) sums[0] += FLOATS(x + at) * load(other + at, count - at);
    return total(sums[0] + sums[1] + (sums[2] + sums[3]));
}

static void round_rows(const void *given, int64_t index, void *scratch) {
    const Product *product = given;
    const Linear job = product->job;
    int64_t width = padded(job.inputs, MIXED);
    float *x = scratch;
    for (int64_t row = index * ROUNDED_AT_ONCE; row < least((index + 1) * ROUNDED_AT_ONCE, job.rows); row++) {
        memset(x + width - MIXED, 0, 4 * MIXED);
        activate(job, job.x + row * job.inputs * (1 + job.is_gated), x);
        if (job.norm_weight) normalize(job, x);
        for (int64_t at = 0; at < job.rank; at++) {
            int is_used = !job.mask || job.mask[row / job.rows_per_mask * job.rank + at];
            product->inner[row * job.rank + at] = is_used ? dot(x, job.a + at * job.inputs, job.inputs) : 0;
        }
        mix(x, width);
        float scale = 1 / (product->steps[row] = step_for(x, width, (BASE / 2 - 1) * (job.planes == 2 ? BASE : 1)));
        uint8_t *to = product->rounded + row * job.planes * width;
        for (int64_t at = 0; at < width; at += LANES) {
            ints whole = nearest(FLOATS(x + at) * scale);
            if (job.planes == 2) {
                ints high = (whole + BASE / 2) >> BITS;
                *(bytes *)(to + width + at) = to_bytes(high + ZERO), whole -= high << BITS;
            }
            *(bytes *)(to + at) = to_bytes(whole + ZERO);
        }
    }
}

static __attribute__((noinline)) void multiply_bytes(int64_t rows, const void *x, int64_t depth, const Panel *panel,
                                                     int32_t *out) {
    if (rows > ROWS - 2) tile_of(ROWS, 0, x, depth, panel->words, depth, out, PANEL);
    else if (rows > 2) tile_of(4, 0, x, depth, panel->words, depth, out, PANEL);
    else tile_of(2, 0, x, depth, panel->words, depth, out, PANEL);
}

// `columns` of one row of y, from its sums. It is a constant for a whole panel, and the loops then unroll.
INLINE void finish_row(const Product *product, const Panel *panel, const int32_t *sums, int64_t row, int64_t first,
                       int64_t columns) {
    const Linear *job = &product->job;
    floats y[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        int at = v * LANES;
        floats sum = to_floats(INTS(sums + at) - INTS(panel->offsets + at));
        if (job->planes == 2) sum += (float)BASE * to_floats(INTS(sums + PANEL + at) - INTS(panel->offsets + at));
        y[v] = sum * (FLOATS(panel->steps + at) * product->steps[row]) + FLOATS(panel->biases + at);
    }
    for (int64_t at = 0; at < job->rank; at++) {
        const float inner = product->inner[row * job->rank + at], *b = job->b + at * job->outputs + first;
        if (inner != 0) UNROLLED for (int v = 0; v < VECTORS; v++)
            if (v * LANES < columns) y[v] += inner * load(b + v * LANES, columns - v * LANES);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        int64_t at = row * job->outputs + first + v * LANES, left = columns - v * LANES;
        if (job->residual && left > 0) y[v] += load(job->residual + at, left);
        store(job->y + at, y[v], left);
    }
}

// One panel for BLOCK rows of bytes. Both stay in a core's own cache.
static void multiply_block(const void *given, int64_t index, void *scratch) {
    const Product *product = given;
    const Linear *job = &product->job;
    int64_t width = padded(job->inputs, MIXED), panels = parts(job->outputs, PANEL), first = index % panels * PANEL;
    int64_t begin = index / panels * BLOCK, end = least(begin + BLOCK, job->rows * job->planes);
    const Panel *panel = (const Panel *)(job->packed + index % panels * panel_size(width));
    int32_t *sums = scratch;
    for (int64_t at = 0; at < job->rank; at++) prefetch(job->b + at * job->outputs + first, 4 * PANEL);
    for (int64_t top = begin; top < end; top += ROWS) {
        for (int64_t row = top; job->residual && job->planes == 1 && row < top + ROWS; row++)
            prefetch(job->residual + row * job->outputs + first, 4 * PANEL);
        multiply_bytes(end - top, product->rounded + top * width, width / 4, panel, sums);
        for (int at = 0; at < least(end - top, ROWS); at += job->planes) {
            int64_t row = (top + at) >> (job->planes - 1), columns = job->outputs - first;
            if (columns >= PANEL) finish_row(product, panel, sums + at * PANEL, row, first, PANEL);
            else finish_row(product, panel, sums + at * PANEL, row, first, columns);
        }
    }
}

int linear(const Linear *job) {
    // Tiles have an even number of rows, so one more may be read. Its sums are dropped.
    int64_t width = padded(job->inputs, MIXED), rows = job->rows * job->planes, size = (rows + 1) * width;
    uint8_t *room = malloc(size + 4 * job->rows * (1 + job->rank));
    if (!room) return 0;
    int64_t blocks = parts(rows, BLOCK) * parts(job->outputs, PANEL);
    Product product = {*job, room, (float *)(room + size), (float *)(room + size) + job->rows};
    int is_done = run(&product.job.pool, round_rows, parts(job->rows, ROUNDED_AT_ONCE), 4 * width) &&
                  run(&product.job.pool, multiply_block, blocks, 4 * ROWS * PANEL);
    free(room);
    return is_done;
}
