// Everything that Python may pass to the kernel libraries. The C++ sources include this file
// through `export.h`, and cffi parses it, so it holds plain C and no preprocessor lines.

// Every library. The checksum is that of this file when the library was built.
uint32_t header_checksum(void);
const char* library_name(void);

// Those after the first three are layouts of a `Matrix`.
typedef enum {
  kFloat32, kBfloat16, kFloat16, kInt8, kPairs, kAmxPairs, kAmxInt8, kBlocks, kJoined
} Dtype;

// The model and sampling libraries: the running total of time in their kernels.
int64_t native_nanoseconds(void);

// The probe library.
bool can_run(const char* path);
bool is_amd(void);

// The gather library.
typedef struct {
  void* outboxes;  // `outbox_bytes()` of shared memory for each rank.
  const int64_t* widths;
  int64_t rank, size, spin_microseconds;
} GatherPlan;

int64_t outbox_bytes(void);
int64_t slot_floats(void);
// Offers this rank's `part`, waits a moment for the others', and joins them all in `whole`. If
// `offers` is false it only waits again. Returns 0, or 1 + a rank that is late, or -1 - a rank
// whose part has another size.
int64_t gather(const GatherPlan* plan, bool offers, const float* part, int64_t rows, float* whole);

// The model library. `ops/backend.py` says what the operations and their arguments mean.
// `ops/formats.py` defines the stored formats. The last two are made from floats while packing.
typedef enum {
  kQ8_0, kQ4_0, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kInts4, kInts8, kFloat8, kRounded4, kRounded5
} Encoding;

typedef struct {
  Encoding encoding;
  Dtype scale_dtype;
  bool has_zeros;
  int64_t group_size;    // In GGUF's types, the weights of a block.
  const int32_t* order;  // Null, or the input that each level multiplies.
} Blocks;

typedef struct Matrix {
  char* data;
  const float* bias;  // Null, or one value for each stacked row.
  Dtype dtype;
  int64_t inputs, outputs;
  bool gated, interleaved;
  Blocks blocks;  // `kBlocks`
  // `kJoined`: ungated matrices of different layouts, stacked, which hold the data and the bias.
  const struct Matrix* parts;
  int64_t num_parts;
} Matrix;

typedef struct {
  const float* weight;  // Null for no norm.
  int64_t size;
  double eps;
} Norm;

typedef struct {
  const int32_t* first_head;  // `[kv_heads + 1]`: the query heads that read each KV head.
  const float* rotary;
  int64_t max_positions, heads, kv_heads, head_dim;
  int64_t behind, ahead, first_key;  // The first two are `AttentionSpec.reach`.
  bool only_caches;
  double scale;
  Norm q_norm, k_norm;
} Spec;

typedef struct {
  void *keys, *values;
  Dtype dtype;
  int64_t count, kv_heads, head_dim, page_size, page_stride, head_stride;
} Pages;

typedef struct {
  const int32_t *positions, *row_starts, *page_table;
  int64_t rows, sequences, table_width, table_stride;
  const int32_t *forks, *paths;  // Null without side rows.
  int64_t path_width;
} Batch;

typedef struct {
  Matrix matrix;
  const void* const* stacked;  // The address of each source row.
  Dtype source_dtype;
  const void *const *scales, *const *zeros;  // The same, where a format holds these apart.
} PackCall;

typedef struct {
  Matrix matrix;
  const int64_t* token_ids;
  float* out;
  int64_t rows;
} EmbedCall;

typedef struct {
  Matrix matrix;
  Norm norm;
  const float *x, *residual;  // The residual may be null.
  float* out;
  int64_t rows;
} LinearCall;

typedef struct {
  Spec spec;
  Pages pages;
  Batch batch;
  float *qkv, *out;
} AttentionCall;

// A mixture's stages. `kRoute` turns `[rows, count]` scores into `[rows * top_k, kRouteWords]`
// routes, which the others read. `kSpread` norms each row and copies it for each of its choices,
// sorted by expert. `kMultiply` takes those through their experts, and `kMix` sums them by row.
typedef enum { kRoute, kSpread, kMultiply, kMix } ExpertStage;
typedef enum { kRouteWords = 4 } RouteSize;

typedef struct {
  ExpertStage stage;
  int64_t count, top_k, width;  // The width is the output's.
  bool normalizes;
  Norm norm;               // `kSpread`
  const Matrix* matrices;  // `kMultiply`
} ExpertWork;

typedef struct {
  const ExpertWork* work;
  const float *x, *routes, *residual;  // The residual is for `kMix`, and may be null.
  float* out;
  int64_t rows;
} ExpertsCall;

// How a call would have left its tensors. One that finds a fault writes nothing.
typedef enum {
  kNone, kRowStarts, kPositions, kPastRotary, kPastTable, kPageNumber, kTokenId, kWantedRow,
  kBeforeFirstKey, kBranches, kSideRowsNotCausal
} Fault;

typedef enum { kLinear, kAttention, kCopyColumns, kSelectRows, kGather, kExperts } StepKind;
// A step's tensor is one of these, or starts at that number of floats a row into the scratch.
typedef enum { kAbsent = -1, kInput = -2, kOutput = -3 } Place;

// A recorded call.
typedef struct {
  StepKind kind;
  bool is_selected;  // Its output has the wanted rows, not the batch's.
  int64_t repeats;   // Its output has this many rows for each of those.
  int64_t input, residual, routes, output;
  int64_t input_width, output_width;
  Matrix matrix;  // `kLinear`
  Norm norm;
  const Spec* spec;  // `kAttention`
  const Pages* pages;
  const ExpertWork* work;  // `kExperts`
  int64_t first_column;    // `kCopyColumns`
  const GatherPlan* plan;  // `kGather`
  int64_t (*gather)(const GatherPlan*, bool, const float*, int64_t, float*);
} Step;

typedef struct {
  const Step* steps;
  int64_t count;
  Batch batch;
  const int64_t* wanted;
  int64_t num_wanted;
  float *x, *out, *scratch;
  int64_t scratch_rows;
  // `replay` starts after `done` steps and advances it. It stops after a gather for which a rank
  // is late, and points to that gather's output. The caller finishes it, and calls again.
  int64_t done;
  bool is_late;
  float* late_output;
  int64_t late_rows;
} ReplayCall;

int64_t packed_bytes(const Matrix* matrix);
void pack(const PackCall* call, int64_t threads);
Fault embed(const EmbedCall* call, int64_t threads);
void linear(const LinearCall* call, int64_t threads);
Fault attention(const AttentionCall* call, int64_t threads);
void experts(const ExpertsCall* call, int64_t threads);
Fault replay(ReplayCall* call, int64_t threads);
bool fuses_multiply_add(void);
// Returns 0 if this process may now use AMX, or else an `errno`. Only the VNNI build has it.
int allow_amx(void);
// Reads nearly all of a buffer, each thread in several streams, and returns the bytes read.
int64_t read_memory(const char* data, int64_t bytes, int64_t streams, int64_t threads);
// Runs independent multiply-adds in registers, and returns the floating-point operations done.
int64_t multiply_and_add(int64_t rounds, int64_t threads);

// The sampling library. `ops/sampling/interface.py` says what everything means.
typedef enum { kGreedy, kCoupled, kRejection, kBlockwise } Rule;
typedef enum { kSeeded = 1, kFinalDrafts = 2, kNoBonus = 4 } Flag;
typedef enum { kOk, kNotFinite, kNoToken } Status;

typedef struct {
  float scale, log_min_p, top_p;
  int32_t top_k;
} Filters;

// A row of a `Table`, which Triton reads too, so it is only aligned as its 32-bit words are.
typedef struct {
  Filters filters;
  int32_t first_row, rule, flags;
  uint32_t stream, seed_low, seed_high, context_low, context_high;
  int32_t num_drafts, first_draft, draft_stride;
  uint32_t draft_address_low, draft_address_high;
} Entry;

typedef struct {
  const char* data;
  Dtype dtype;
  int64_t stride, vocab;
} Logits;

typedef struct {
  Logits logits;
  const Entry* entries;
  int64_t count, max_threads;
} SamplingCall;

typedef struct {
  const uint64_t* key;
  const int64_t* earlier;
  int64_t step, entry_stride, step_stride;
  int64_t* tokens;
  float* confidence;
} DrawCall;

typedef struct {
  const uint64_t* key;
  const int64_t* drafts;
  Dtype draft_dtype;
  int64_t max_drafts;
  int32_t* out;
} VerifyCall;

typedef struct {
  const int64_t* tokens;
  int64_t n;
  int32_t *token_ids, *ranks;
  float* logprobs;
} LogprobsCall;

void sampling_draw(const SamplingCall* rows, const DrawCall* call);
void sampling_verify(const SamplingCall* rows, const VerifyCall* call);
void sampling_probs(const SamplingCall* rows, float* out);
void sampling_logprobs(const SamplingCall* rows, const LogprobsCall* call);
