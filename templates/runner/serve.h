// Serves one model over a stream of bytes, so that a process, an emulator, a remote shell and a serial line are all
// alike.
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
// Buffers are numbered: the inputs, the outputs, the arena, the state and, if any are open, the dimensions.
//
// Include the model's header and a platform's port first. The port defines these in the namespace `port`:
//
//   bool receive(void*, size_t)            false at the end of the input
//   void send(const void*, size_t)
//   bool end_reply()                       false if nobody listens any more
//   void* allocate(size_t)                 memory whose ends are guarded
//   void check(const void*, size_t)        ends the program if something has been written beside such memory
//   uint64_t* times(uint64_t count)        room for so many times, until the next call; null if there is none
//   uint64_t nanoseconds(Function)         how long the function takes
#pragma once

namespace runner {

constexpr uint64_t kProtocol = 1;

enum Command : uint64_t { kDescribe, kWrite, kRead, kFill, kReset, kRun, kTime, kTarget, kCommandCount };
constexpr uint64_t kArgumentCounts[kCommandCount] = {0, 2, 3, 2, 0, 2, 3, 0};

struct Model {
  const crosskern_info* info;
  int (*run)(const void* const*, void* const*, const crosskern_context*);
  int (*reset)(const crosskern_context*);
  const char* (*error)(int);  // may be null for a model that has no checks
  int (*run_steps)(const void* const*, void* const*, int64_t*, const crosskern_context*, int, int);
  int step_count;
  const crosskern_dims* dims;  // these two are null unless some are open
  int (*run_dims)(const void* const*, void* const*, int64_t*, const crosskern_context*);
};

inline void begin_reply(uint64_t status, uint64_t size) {
  const uint64_t head[] = {sizeof status + size, status};
  port::send(head, sizeof head);
}

class Server {
 public:
  explicit Server(const Model& model)
      : model_(model),
        arena_(model.info->input_count + model.info->output_count),
        count_(arena_ + (model.dims ? 3 : 2)) {
    buffers_ = static_cast<void**>(port::allocate(count_ * sizeof(void*)));
    for (size_t i = count_; i-- > 0;) buffers_[i] = port::allocate(size_of(i));
    context_ = {sizeof context_, buffers_[arena_], buffers_[arena_ + 1], nullptr, nullptr};
  }

  // Answers one request, or returns false at the end of the input.
  bool answer() {
    if (!port::receive(&unread_, sizeof unread_)) return false;
    if (const char* error = execute()) {
      for (char unwanted; receive(&unwanted, 1);) {
      }
      reply(error, __builtin_strlen(error), 1);
    }
    return port::end_reply();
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
        __builtin_memset(bytes(a), int(b & 0xff), size_of(a));
        return reply();
      case kReset:
        return report(model_.reset(&context_), "the model refused its context");
      case kTarget:
        return reply(model_.info->target, __builtin_strlen(model_.info->target));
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
    begin_reply(0, sizeof head + count_ * sizeof(uint64_t));
    port::send(head, sizeof head);
    for (size_t i = 0; i < count_; ++i) {
      const uint64_t size = size_of(i);
      port::send(&size, sizeof size);
    }
    return nullptr;
  }

  // A whole run goes through the function that users call.
  int run(int first, int last) {
    void* const* outputs = buffers_ + model_.info->input_count;
    int64_t* dims = model_.dims ? static_cast<int64_t*>(buffers_[arena_ + 2]) : nullptr;
    if (first > 0 || last < model_.step_count) return model_.run_steps(buffers_, outputs, dims, &context_, first, last);
    return dims ? model_.run_dims(buffers_, outputs, dims, &context_) : model_.run(buffers_, outputs, &context_);
  }

  const char* report(int status, const char* refusal = "the model refused its arguments") {
    check_buffers();
    if (status == CROSSKERN_OK) return reply();
    const bool is_unsuited = status == CROSSKERN_ERROR_PROCESSOR;
    if ((status < CROSSKERN_ERROR_CHECK && !is_unsuited) || !model_.error) return refusal;
    return reply(model_.error(status), __builtin_strlen(model_.error(status)), is_unsuited ? 3 : 2);
  }

  // A run that ends early has no time worth reporting.
  const char* time(int first, int last, uint64_t repeats) {
    uint64_t* times = port::times(repeats);
    if (!times) return "too many repeats";
    int status = CROSSKERN_OK;
    for (uint64_t i = 0; i < repeats && status == CROSSKERN_OK; ++i) {
      times[i] = port::nanoseconds([&] { status = run(first, last); });
    }
    if (status != CROSSKERN_OK) return report(status);
    check_buffers();
    return reply(times, repeats * sizeof(uint64_t));
  }

  void check_buffers() const {
    for (size_t i = 0; i < count_; ++i) port::check(buffers_[i], size_of(i));
  }

  size_t size_of(size_t buffer) const {
    const crosskern_info& info = *model_.info;
    if (buffer < size_t(info.input_count)) return info.inputs[buffer].size;
    if (buffer < arena_) return info.outputs[buffer - info.input_count].size;
    if (buffer == arena_ + 2) return model_.dims->count * sizeof(int64_t);
    return buffer == arena_ ? info.arena_size : info.state_size;
  }

  char* bytes(uint64_t buffer) const { return static_cast<char*>(buffers_[buffer]); }

  bool is_range(uint64_t buffer, uint64_t offset, uint64_t size) const {
    return buffer < count_ && offset <= size_of(buffer) && size <= size_of(buffer) - offset;
  }

  bool receive(void* into, uint64_t size) {
    if (size > unread_) return false;
    unread_ -= size;
    return port::receive(into, size);
  }

  const char* reply(const void* data = "", uint64_t size = 0, uint64_t status = 0) {
    begin_reply(status, size);
    port::send(data, size);
    return nullptr;
  }

  Model model_;
  size_t arena_, count_;  // the number of that buffer, and of all
  void** buffers_;
  crosskern_context context_;
  uint64_t unread_ = 0;  // of the current frame
};

inline int serve(const Model& model) {
  Server server(model);
  while (server.answer()) {
  }
  return 0;
}

}  // namespace runner
