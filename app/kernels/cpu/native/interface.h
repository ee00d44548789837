/* What Python sees. cffi parses this file, so it holds declarations and no directives.
   Each operation of `ops.py` and `sparse_ops.py` has a struct of its name, with a field per argument. */

enum type {
    F32, F16, BF16, F8_E4M3, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
    IQ4_NL, IQ4_XS, MXFP4, NVFP4, Q1_0, Q2_0, TQ1_0, TQ2_0,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S
};
enum activation { SILU, GELU, SIGMOID, SOFTPLUS, SQRT_SOFTPLUS, SOFTMAX, SWIGLU_OAI };
enum { PANEL = 16, PAGE_ROWS = 16 };
enum { MAX_HEAD_SIZE = 512, MAX_JOINED = 4, MAX_EXPERTS = 2048, MAX_TAPS = 8, MAX_STREAMS = 64 };

/* A row of floats per token. An optional one that is absent has no data. */
struct value { float *data; size_t stride; int width; };
/* Weights as `pack` leaves them. */
struct matrix { const uint8_t *data; enum type type; int rows, columns; };
/* A layer's paged history. `pool` says which page table finds its pages. */
struct rows { uint8_t *data; enum type type; size_t page_bytes; int width, window, pool, stride; };
/* A block of floats per sequence. */
struct slot { float *data; size_t size; };
/* Each expert is one block of memory: its gate, up and down matrices in turn.
   One whose address is null is skipped. `heat`, if any, counts the tokens that go to each. */
struct stack { const uint8_t **addresses; int count; struct matrix gate, up, down; int64_t *heat; };

/* All that differs between two replays of a recording. */
struct batch {
    int token_count, span_count, output_count, table_width;
    const int32_t *tokens, *positions, *spans; /* [token] */
    const int32_t *starts;                     /* [span + 1]: each span's first token */
    const int32_t *slots;                      /* [span] */
    const int32_t *outputs;                    /* the tokens whose logits are wanted */
    const int32_t *tables;                     /* [pool][span][table_width] */
};

struct embed { struct value out; struct matrix table; };
struct outputs { struct value out, x; };
struct columns { struct value out, x; int start, size, period; };
struct concat { struct value out, left, right; };
struct add { struct value out, x, y; };
struct scale { struct value out, x; const float *weight; int size; float factor; };
struct softcap { struct value out, x; float cap; };
struct norm { struct value out, x; const float *weight; int size; float eps; };
struct gate { struct value out, gate, x; enum activation activation; float limit; };
struct matmul {
    struct value out, x, residual;
    struct matrix weights[MAX_JOINED];
    const float *scales[MAX_JOINED], *biases[MAX_JOINED];
    float factor;
};
struct angles { struct value out; const float *frequencies, *divisors; float magnitude; int shift; };
struct rope { struct value out, x, angles; const float *norm; int size, offset, adjacent; float eps; };
struct store {
    struct value k, v, angles;
    struct rows rows;
    const float *norm;
    int size, offset, adjacent;
    float eps;
};
struct attention { struct value out, q; struct rows history; const float *sinks; int size, ahead; float factor; };
struct route {
    struct value out, logits;
    const float *bias, *scales, *table;
    enum activation scoring;
    int normalize;
    float factor;
};
struct experts {
    struct value out, x, routing;
    struct stack stack;
    const float *scales[3], *biases[3]; /* of gate, up and down */
    enum activation activation;
    float limit;
    /* For experts that come in waves: [visit][width + PANEL], summed once no more are to come. */
    float *results;
    int more_to_come;
};
struct keep { struct value x; struct slot log; };
struct recall { struct value out; struct slot log; };
struct convolve { struct value out, x; struct slot slot; const float *weight; };
struct delta_rule {
    struct value out, qkv, beta, alpha;
    struct slot slot;
    const float *rate, *bias;
    int key_heads, key_size;
};
struct append { struct value x; struct rows rows; };
struct compress { struct value out; struct rows history; const float *bias; int ratio, overlap; };
struct select { struct value out, q, weights; struct rows history; };
struct sparse_attention { struct value out, q, chosen; struct rows recent, distant; const float *sinks; };
struct collapse { struct value out, streams, logits; const float *scale, *base; float eps; };
struct expand { struct value out, streams, x, logits; const float *scale, *base; float eps; int rounds; };

/* The threads of one shard. Whoever calls `replay` is one of them. */
struct team;
struct team *team_start(int threads);
void team_stop(struct team *team);

struct context { struct team *team; const struct batch *batch; int rows; };
typedef void (*kernel)(const struct context *context, const void *arguments);
struct call { kernel run; const void *arguments; int per_output; };

/* Null if this processor lacks the instruction set ("avx512", "avx2", ...) or the operation. */
kernel find_kernel(const char *instructions, const char *operation);
/* Returns 0, or 1 if memory ran out. */
int replay(struct team *team, const struct call *calls, int count, const struct batch *batch);

/* Sets an IQ type's codebook from its [entry][column] values. Call it before the type is used. */
void set_codebook(enum type type, const int8_t *values);

/* Rearranges rows as the file has them into panels, padding the last one. */
void pack(enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels);
/* Whole experts, each from one block of memory to another. The team may be null. */
void pack_experts(struct team *team, const struct stack *stack, const uint8_t **sources, uint8_t **targets, int count);
/* The same, straight from files: each expert has three places. Returns whether all was read.
   Unless it `may_wait`, it reads only what the page cache has. */
struct place { int64_t file, offset; };
int read_experts(struct team *team, const struct stack *stack, const struct place *places, uint8_t **targets, int count, int may_wait);
/* Back to rows as the file has them. */
void unpanel(enum type type, const uint8_t *panels, int rows, int columns, uint8_t *rows_out);
/* The reverse, as floats: `count` rows by number. */
void unpack(const struct matrix *matrix, const int32_t *rows, int count, float *out);
