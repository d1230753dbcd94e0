// What the host, the GPU and the CPU pool say to each other during a decode window. kernels/abi.py mirrors these
// declarations, and a test has the compiler confirm that they agree.
//
// The protocol
// 1. The host writes the Window, the Sampling of new sequence slots and the experts' placement into page-locked RAM,
//    starts the pool and launches its graphs. One window may be queued behind another, so those buffers and the results
//    come in two sets.
// 2. Each piece of work for the pool has a ticket. Ticket 0 reads the n-gram rows and begins at once. The others are
//    the layers' experts. When a layer has misses for the CPU, the GPU writes their jobs and inputs, fences, and rings
//    the doorbell: it stores stamp(window, ticket) in `bell`. A layer without any neither rings nor waits.
// 3. The pool writes its results, then stores the same stamp in `answer`, which the GPU spins on. Stamps only grow.
// 4. Each depth of the draft chain first stores stamp(window, depth) in `progress`, which says that the choices before
//    it are in RAM. The host can then queue the next window while the last draft is being made.
// 5. The last kernel rings TICKET_END, once the choices and the trace are in RAM. The pool then wakes the host.
//
// Beside all this, the prefetcher copies experts that the next layer is likely to miss (cuda/prefetch.cuh). Nothing
// waits for it, and the host has no part in it.
//
// Stages
// A model that is split over several cards has a stage of consecutive layers on each. The stages of a window run one
// after another, and the next window's first stage after them all: each card's stream waits for an event of the card
// before it, so no kernel spins for that. Every stage begins by copying the same Window and placement, and all use one
// Mailbox, whose tickets count on through the stages. A stage ends by copying its rows' residuals, picks and carried
// values to RAM, from where the next takes them. Only the last stage samples, drafts and rings TICKET_END.
//
// Time-outs
// A display driver resets a card that stays busy for 2 s, and a pool that reads from a slow drive can take longer.
// 1. Once a window has run for `patience_ns`, its spin for `answer` (await_answer in cuda/signals.cuh) stores the
//    window's serial in `timed_out`, and ends. The window runs on with stale data, and waits for nothing more.
// 2. Any other window that begins while `timed_out` is set has no rows. So the one queued behind changes nothing.
//    The later stages of the window itself do run, each with the whole patience, so that all have replayed their rows.
// 3. Once both have ended, the host clears `timed_out` and runs them again. The first has no rows to replay any more,
//    since those have entered the state. It overwrites all else that it wrote. This time the host launches a step that
//    has a ticket only when the answer is there, so no kernel may both ring the bell and wait for its answer.
//
// Faults
// The host aborts a window by setting `fault`, which also ends the GPU's spin for `answer`. A window with a fault has
// no valid result. Two spins can set it too:
//   the pool's for `bell` (await_bell in cpu/pool.c), after DEADLINE_S. It also ends on any fault;
//   a GPU block's for earlier blocks of its kernel (await_count in cuda/signals.cuh), which does not read `fault`.
// The other waits set no fault:
//   the pool's threads spin on each other, with no deadline and without reading `fault`. The leader waits for a step's
//     items, which need only memory and the drive. The others wait for the leader to end the task;
//   the host polls `progress` only until the pool ends the window, which it does on any fault;
//   the host polls for an idle GPU without reading `fault`, and raises an error after DEADLINE_S.
#pragma once

enum {
  MAX_ROWS = 64,      // of a window
  PAGE_TOKENS = 64,   // of a KV page
  MAX_BIASES = 1024,  // of a request's logit_bias
  MAX_LOGPROBS = 20,  // alternatives that a Choice can list
  MAX_LANDINGS = 63,  // which makes Landings 256 bytes
  MAX_FETCHES = 32,   // in one layer
  MAX_GUESSES = 4,    // the experts of one layer that may be prefetched
  MAX_PREFETCH_WARPS = 128,
  EXPERT_MATRICES = 3,        // gate, up and down
  MOST_POOL_PICKS = 2048,     // that the CPU pool takes in one layer of a prefill pass
  MAX_DRAFTS = 7,             // of one sequence in a window
  SLOT_UNIT = 256,            // expert slots are named by their offset in the arena, in units of this many bytes
  READ_AHEAD_BYTES = 131072,  // Linux may cut a longer request short
  TICKET_END = 1023,          // the ticket that ends a window, above all others
  DEADLINE_S = 20,            // far longer than any healthy wait
};

enum {
  FAULT_NONE = 0,
  FAULT_ABORTED = 1,   // the host gave the window up
  FAULT_GPU_LATE = 2,  // the pool, or a block of the GPU, waited in vain for the GPU
  FAULT_READ = 3,      // the pool could not read the model's file
};

// An expert's place, which is its entry in the expert table. A higher place is nearer to the GPU.
enum {
  AT_DRIVE = 0,
  AT_RAM = 1,
  AT_LOCKED = 2,  // in page-locked RAM, from where the GPU can fetch it
  AT_VRAM = 3,    // AT_VRAM + n is the expert slot at offset n * SLOT_UNIT in the arena
};

// A pick's route, which says who computed it.
enum {
  BY_HIT = 0,       // the GPU, from its cache
  BY_PREFETCH = 1,  // the GPU, after a fetch that the prefetcher had begun or completed
  BY_FETCH = 2,     // the GPU, after copying the expert over PCIe
  BY_CPU = 3,       // the CPU pool, or the pool and the GPU if the expert is divided (see Job)
  BY_SKIP = 4,      // nobody (skip_from in Moe)
};

// An expert's matrices, in the order in which an expert slot holds them.
enum { GATE_MATRIX = 0, UP_MATRIX = 1, DOWN_MATRIX = 2 };

// One token of one sequence.
typedef struct {
  i32 token;
  i32 position;
  i32 slot;     // the sequence slot, which has the recurrent state, the history and the page table
  i32 page;     // the KV page that holds this position
  i32 earlier;  // how many rows of the same sequence come before this one in the window
  i32 awaited;  // if not 0, the token is not known yet: it is choice awaited - 1 of the window before
  i32 source;   // in a draft window, the row of the window before whose residual this one reads
} Row;

// One sequence's rows in a window.
typedef struct {
  i32 first;
  i32 count;
  i32 replay;      // how many rows of the sequence's previous window were kept, and enter its recurrent state first
  i32 sampled;     // how many of the last rows choose a token; all but the first of those rows are drafts
  i32 output;      // the output of the first sampled row
  i32 next_token;  // if no row is sampled, the token after the last row
  i32 next_page;   // the page after the last row's, if the drafts reach it
  i32 drafts;      // how many tokens the draft layer is to propose
} Run;

// A row whose logits are wanted.
typedef struct {
  i32 row;
  i32 choice;  // the index of its Choice
  i32 given;   // whether the next token is known, and is only to be scored
  i32 token;   // that token, if it is given
  i32 masked;  // whether only the tokens of this output's mask may be drawn
} Output;

// The rows that go through the model together. The host writes it, and the first kernel copies it into VRAM.
typedef struct {
  u64 serial;  // grows from one window to the next
  i32 rows;
  i32 runs;
  i32 outputs;
  i32 padding;
  Row row[MAX_ROWS];
  Run run[MAX_ROWS];
  Output output[MAX_ROWS];
} Window;

// How one sequence slot draws its tokens. The biases must stay last, since the GPU copies only what comes before them.
typedef struct {
  u64 seed;
  float temperature;
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repeat_penalty;
  i32 top_k;
  i32 repeat_last_n;
  i32 reply_start;  // the presence and frequency penalties count the tokens from this position on
  i32 logprobs;     // how many alternatives each Choice lists
  i32 biases;       // how many entries of the two arrays are used
  i32 bias_token[MAX_BIASES];
  float bias[MAX_BIASES];
} Sampling;

// A drawn token. A window has one for each output, and then one for each of its drafts, by depth and run.
//
// Log-probabilities are the model's own, before penalties and temperature. If a row's logits are not finite, its token
// is 0 and its logprob a NaN, and the other rows of the window stand.
typedef struct {
  i32 token;
  float logprob;
  i32 top_token[MAX_LOGPROBS];
  float top_logprob[MAX_LOGPROBS];
} Choice;

// Free expert slots of one size that this window's fetches may land in. The GPU takes them from the end.
typedef struct {
  i32 count;
  u32 place[MAX_LANDINGS];
} Landings;

// One row's choice of one expert. A window's trace is Pick[row][layer][rank].
typedef struct {
  i32 expert;
  i32 route;
  u32 landed;  // the place that a fetch was copied to and stays in, or else AT_DRIVE
  float weight;
} Pick;

// One expert and the picks that it is to compute. The pool's list of jobs ends at a count of 0.
// The GPU moves the first four words at once, and the next four too (cuda/job.cuh).
//
// So that PCIe and the pool end together, a layer may divide one miss, which is then a job of both sides. The pool
// leaves its products in host_out[pick] as float[gate, up][pool_rows]. The GPU fetches and computes all the rest.
typedef struct {
  i32 expert;
  i32 count;
  u32 place;
  u32 landed;          // as in Pick
  u32 copied[2];       // how many warps of experts.cu have fetched their share of gate and up, and of down
  u32 multiplied;      // how many tiles of gate and up are done
  u16 guess;           // for a prefetched expert, its index among the layer's guesses; otherwise MAX_GUESSES
  u16 pool_rows;       // for a divided expert, how many first rows of gate and of up are the pool's; otherwise 0
  u16 pick[MAX_ROWS];  // each as row * used + rank
} Job;

// One matrix of a guessed expert, and where it goes in a prefetch buffer.
typedef struct {
  const u8* source;
  u8* target;
  u32 bytes;  // 0 if there is no such guess
  u32 first_piece;
} GuessedMatrix;

// The experts that a layer is likeliest to miss, best first. An unused entry is -1.
typedef struct {
  i32 expert[MAX_GUESSES];
  GuessedMatrix matrix[MAX_GUESSES * EXPERT_MATRICES];
} Guesses;

// The words in VRAM that the prefetcher and the layers signal with.
typedef struct {
  u64 request;
  u64 request_line[14];
  u64 silent_windows;  // in a row, in which the prefetcher has heard no request
  u64 progress[MAX_PREFETCH_WARPS];
} PrefetchSignals;

// The words that the three sides signal with, in page-locked RAM. The padding gives each a cache line to itself.
typedef struct {
  u64 bell;
  u64 bell_line[15];
  u64 answer;
  u64 answer_line[15];
  u64 progress;
  u64 progress_line[15];
  u64 patience_ns;  // how long a window may run and still wait for the pool
  u64 began_ns;     // when the latest stage began, by its card's clock
  u64 timed_out;    // the serial of a window that has given up waiting, or 0
  u32 fault;
} Mailbox;

// Returns a row's token. `earlier` holds the choices of the window before.
INLINE i32 token_of(Row row, const Choice* earlier) { return row.awaited ? earlier[row.awaited - 1].token : row.token; }

// Returns a number that names a ticket of a window, and that is larger for every later ticket and window.
INLINE u64 stamp(const Window* window, u32 ticket) { return window->serial * (TICKET_END + 1) + ticket; }

// Returns the serial of the window that a stamp belongs to.
INLINE u64 serial_of(u64 stamp) { return stamp / (TICKET_END + 1); }
