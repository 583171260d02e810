// Serves one model on stdin and stdout, so that a local process, an emulator and a remote shell are all alike.
//
// Every number is a little-endian uint64. A frame is its length, then that many bytes. A request starts with a
// command, and a reply with a status: 0 and the result, 1 and a message, 2 and the message of a check that the
// model's inputs failed, or 3 and a message if the processor lacks the model's instructions.
//
//   describe                      -> protocol, step count, input count, output count, each buffer's size
//   write  buffer offset bytes    ->
//   read   buffer offset size     -> bytes
//   fill   buffer byte            ->
//   reset                         ->
//   run    first last             ->                              steps first to last - 1
//   time   first last repeats     -> nanoseconds for each repeat
//   target                        -> the name of the level that runs
//
// Buffers are numbered: the inputs, the outputs, the arena, the state.
// Include the model's header and processor.h first.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

namespace runner {

constexpr uint64_t kProtocol = 1;
constexpr uint64_t kMaxRepeats = 1000000;

enum Command : uint64_t { kDescribe, kWrite, kRead, kFill, kReset, kRun, kTime, kTarget, kCommandCount };
constexpr uint64_t kArgumentCounts[kCommandCount] = {0, 2, 3, 2, 0, 2, 3, 0};

struct Model {
  const crosskern_info* info;
  int (*run)(const void* const*, void* const*, const crosskern_context*);
  int (*reset)(const crosskern_context*);
  const char* (*error)(int);  // may be null for a model that has no checks
  int (*run_steps)(const void* const*, void* const*, const crosskern_context*, int, int);
  int step_count;
};

// Memory that ends at a page which faults, so that an access past its end is a crash and never a lucky pass.
inline void* allocate_guarded(size_t size) {
  const size_t page = size_t(sysconf(_SC_PAGESIZE)), usable = (size + page - 1) / page * page;
  char* mapped = static_cast<char*>(mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mapped == MAP_FAILED || (usable > 0 && mprotect(mapped + page, usable, PROT_READ | PROT_WRITE) != 0)) {
    fprintf(stderr, "cannot allocate %zu bytes\n", size);
    exit(3);
  }
  return mapped + page + usable - size;
}

inline uint64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return uint64_t(now.tv_sec) * 1000000000u + uint64_t(now.tv_nsec);
}

inline void begin_reply(FILE* replies, uint64_t status, uint64_t size) {
  const uint64_t head[] = {sizeof status + size, status};
  fwrite(head, sizeof head, 1, replies);
}

class Server {
 public:
  Server(const Model& model, FILE* requests, FILE* replies)
      : model_(model),
        requests_(requests),
        replies_(replies),
        count_(model.info->input_count + model.info->output_count + 2) {
    const crosskern_info& info = *model.info;
    buffers_ = static_cast<void**>(allocate_guarded(count_ * sizeof(void*)));
    sizes_ = static_cast<uint64_t*>(allocate_guarded(count_ * sizeof(uint64_t)));
    for (int i = 0; i < info.input_count; ++i) sizes_[i] = info.inputs[i].size;
    for (int i = 0; i < info.output_count; ++i) sizes_[info.input_count + i] = info.outputs[i].size;
    sizes_[count_ - 2] = info.arena_size;
    sizes_[count_ - 1] = info.state_size;
    for (size_t i = 0; i < count_; ++i) buffers_[i] = allocate_guarded(sizes_[i]);
    context_ = {sizeof context_, buffers_[count_ - 2], buffers_[count_ - 1], nullptr, nullptr};
  }

  // Answers one request, or returns false at the end of the input.
  bool answer() {
    if (fread(&unread_, sizeof unread_, 1, requests_) != 1) return false;
    if (const char* error = execute()) {
      while (unread_ > 0 && getc(requests_) != EOF) --unread_;
      begin_reply(replies_, 1, strlen(error));
      fputs(error, replies_);
    }
    return fflush(replies_) == 0;
  }

 private:
  // Replies and returns null, or returns what is wrong.
  const char* execute() {
    uint64_t command, arguments[3] = {};
    if (!receive(&command, sizeof command) || command >= kCommandCount) return "unknown command";
    if (!receive(arguments, kArgumentCounts[command] * sizeof(uint64_t))) return "too few arguments";
    if (command != kWrite && unread_ > 0) return "too many arguments";
    const auto [a, b, c] = arguments;
    switch (command) {
      case kDescribe:
        return describe();
      case kWrite:
        if (!is_range(a, b, unread_)) return "range outside the buffer";
        return receive(bytes(a) + b, unread_) ? reply() : "frame cut short";
      case kRead:
        return is_range(a, b, c) ? reply(bytes(a) + b, c) : "range outside the buffer";
      case kFill:
        if (!is_range(a, 0, 0)) return "range outside the buffer";
        memset(bytes(a), int(b & 0xff), sizes_[a]);
        return reply();
      case kReset:
        return report(model_.reset(&context_), "the model refused its context");
      case kTarget:
        return reply(model_.info->target, strlen(model_.info->target));
      default:
        if (a > b || b > uint64_t(model_.step_count)) return "range outside the steps";
        if (command == kTime) return time(int(a), int(b), c);
        return report(run(int(a), int(b)));
    }
  }

  const char* describe() {
    const crosskern_info& info = *model_.info;
    const uint64_t head[] = {kProtocol, uint64_t(model_.step_count), uint64_t(info.input_count),
                             uint64_t(info.output_count)};
    begin_reply(replies_, 0, sizeof head + count_ * sizeof(uint64_t));
    fwrite(head, sizeof head, 1, replies_);
    fwrite(sizes_, sizeof(uint64_t), count_, replies_);
    return nullptr;
  }

  // A whole run goes through the function that users call.
  int run(int first, int last) {
    void* const* outputs = buffers_ + model_.info->input_count;
    if (first == 0 && last == model_.step_count) return model_.run(buffers_, outputs, &context_);
    return model_.run_steps(buffers_, outputs, &context_, first, last);
  }

  const char* report(int status, const char* refusal = "the model refused its arguments") {
    if (status == CROSSKERN_OK) return reply();
    const bool is_unsuited = status == CROSSKERN_ERROR_PROCESSOR;
    if ((status < CROSSKERN_ERROR_CHECK && !is_unsuited) || !model_.error) return refusal;
    return reply(model_.error(status), strlen(model_.error(status)), is_unsuited ? 3 : 2);
  }

  // A run that ends early has no time worth reporting.
  const char* time(int first, int last, uint64_t repeats) {
    if (repeats > kMaxRepeats) return "too many repeats";
    uint64_t* times = static_cast<uint64_t*>(malloc(repeats * sizeof(uint64_t) + 1));
    if (!times) return "no memory for so many repeats";
    int status = CROSSKERN_OK;
    for (uint64_t i = 0; i < repeats && status == CROSSKERN_OK; ++i) {
      const uint64_t start = nanoseconds();
      status = run(first, last);
      times[i] = nanoseconds() - start;
    }
    const char* error = status == CROSSKERN_OK ? reply(times, repeats * sizeof(uint64_t)) : report(status);
    free(times);
    return error;
  }

  char* bytes(uint64_t buffer) const { return static_cast<char*>(buffers_[buffer]); }

  bool is_range(uint64_t buffer, uint64_t offset, uint64_t size) const {
    return buffer < count_ && offset <= sizes_[buffer] && size <= sizes_[buffer] - offset;
  }

  bool receive(void* into, uint64_t size) {
    if (size > unread_) return false;
    unread_ -= size;
    return fread(into, 1, size, requests_) == size;
  }

  const char* reply(const void* data = "", uint64_t size = 0, uint64_t status = 0) {
    begin_reply(replies_, status, size);
    fwrite(data, 1, size, replies_);
    return nullptr;
  }

  Model model_;
  FILE* requests_;
  FILE* replies_;
  size_t count_;
  void** buffers_;
  uint64_t* sizes_;
  crosskern_context context_;
  uint64_t unread_ = 0;  // of the current frame
};

// Answers `--probe` with the features that the processor has, or that an emulator pretends to.
inline bool probe(int count, char** arguments) {
  if (count != 2 || strcmp(arguments[1], "--probe") != 0) return false;
  fputs("probed", stdout);
  unsigned feature = 1;
  for (const char* name : processor::kNames) {
    if (processor::has(feature)) printf(" %s", name);
    feature <<= 1;
  }
  puts("");
  return true;
}

inline int serve(const Model& model, FILE* requests = stdin, FILE* replies = stdout) {
  Server server(model, requests, replies);
  while (server.answer()) {
  }
  return 0;
}

}  // namespace runner
