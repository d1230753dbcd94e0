// What the host, the GPU and the CPU pool say to each other during a window. abi.py reads these declarations.
//
// The protocol
// 1. The verifier writes the Window, the Sampling of new slots and the placement into page-locked RAM, starts the pool
//    and launches its graphs. One window may be queued behind another, so those buffers and the results come in two
//    sets.
// 2. Each piece of work for the pool has a ticket. Ticket 0 reads the n-gram rows and begins at once. The others
//    are the layers' experts: when a layer has misses for the CPU, the GPU writes their jobs and inputs, fences,
//    and stores stamp(window, ticket) in `bell`. A layer without any neither rings nor waits.
// 3. The pool writes its results, then stores the same stamp in `answer`, which the GPU spins on. Stamps only grow.
// 4. Each depth of the draft chain first stores stamp(window, depth) in `progress`: the choices before it are in RAM.
//    The verifier can then queue the next window while the last draft is being made.
// 5. The last kernel rings TICKET_END, once the choices and the trace are in RAM. The pool then wakes the verifier.
// Every spin has a deadline, and one between host and GPU also ends when `fault` is set. A window with a fault has no
// valid result.
#pragma once

enum {
  MAX_ROWS = 64,
  PAGE_TOKENS = 64,
  MAX_BIASES = 1024,
  MAX_LOGPROBS = 20,
  MAX_LANDINGS = 63,
  MAX_FETCHES = 32,        // in one layer
  MOST_POOL_PICKS = 2048,  // of a prompt pass, in one layer
  MAX_DRAFTS = 7,
  SLOT_UNIT = 256,            // slots of the expert arena are named by their offset in these units
  READ_AHEAD_BYTES = 131072,  // Linux may cut a longer request short
  TICKET_END = 1023,
  DEADLINE_S = 20,
};

enum { FAULT_NONE = 0, FAULT_ABORTED = 1, FAULT_POOL_LATE = 2, FAULT_GPU_LATE = 3, FAULT_READ = 4 };

// An entry of the expert table. AT_VRAM + n is slot n of the arena.
enum { AT_DRIVE = 0, AT_RAM = 1, AT_LOCKED = 2, AT_VRAM = 3 };

enum { BY_HIT = 0, BY_FETCH = 1, BY_CPU = 2, BY_SKIP = 3 };

typedef struct {
  i32 token, position;
  i32 slot;     // whose recurrent state, history and page table
  i32 page;     // the KV page that holds this position
  i32 earlier;  // rows of the same sequence before this one in the window
  i32 awaited;  // if not 0, the token is not known yet: it is choice awaited - 1 of the window before
  i32 source;   // in a draft window, the row of the window before whose residual this one reads
} Row;

// The rows of one sequence.
typedef struct {
  i32 first, count;
  i32 replay;  // how many rows of the sequence's previous window were kept, and now enter its recurrent state
  i32 sampled,
      output;      // the last `sampled` rows choose a token, the first of them as that output; all but it are drafts
  i32 next_token;  // if no row is sampled, the token after the last row
  i32 next_page;   // the page after the last row's, if the drafts reach it
  i32 drafts;      // how many tokens the draft layer is to propose
} Run;

// A row whose logits are wanted.
typedef struct {
  i32 row;
  i32 choice;        // where its Choice goes
  i32 given, token;  // if `given`, the next token is known and only scored
  i32 masked;        // whether only the tokens of this output's mask may be drawn
} Output;

typedef struct {
  u64 serial;
  i32 rows, runs, outputs, padding;
  Row row[MAX_ROWS];
  Run run[MAX_ROWS];
  Output output[MAX_ROWS];
} Window;

typedef struct {
  u64 seed;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repeat_penalty;
  i32 top_k, repeat_last_n;
  i32 reply_start;  // presence and frequency count the tokens from this position on
  i32 logprobs, biases;
  i32 bias_token[MAX_BIASES];
  float bias[MAX_BIASES];
} Sampling;

// A window has one for each output, and then its drafts, by depth and run.
// Log-probabilities are the model's own, before penalties and temperature. If a row's logits are not finite, its token
// is 0 and its logprob a NaN, and the other rows of the window stand.
typedef struct {
  i32 token;
  float logprob;
  i32 top_token[MAX_LOGPROBS];
  float top_logprob[MAX_LOGPROBS];
} Choice;

// Free slots of one size that this window's fetches may land in.
typedef struct {
  i32 count;
  u32 place[MAX_LANDINGS];
} Landings;

// One row's choice of one expert. The trace is Pick[row][layer][rank].
typedef struct {
  i32 expert, route;
  u32 landed;  // the place that a fetch was copied to, else AT_DRIVE
  float weight;
} Pick;

// One expert and its picks, each as row * used + rank. The pool's list of jobs ends at a count of 0.
typedef struct {
  i32 expert, count;
  u32 place, landed;
  u32 copied[2], multiplied, padding;  // the progress of experts.cu
  u16 pick[MAX_ROWS];
} Job;

// Each word has a cache line to itself.
typedef struct {
  u64 bell, bell_line[15];
  u64 answer, answer_line[15];
  u64 progress, progress_line[15];
  u32 fault;
} Mailbox;

INLINE i32 token_of(Row row, const Choice* earlier) { return row.awaited ? earlier[row.awaited - 1].token : row.token; }

INLINE u64 stamp(const Window* window, u32 ticket) { return window->serial * (TICKET_END + 1) + ticket; }
