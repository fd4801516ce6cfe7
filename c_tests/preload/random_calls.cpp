// Makes random calls, bad ones too, and prints all that a program could see of them:
//   random_calls SEED STEPS dlsym|proc-address|proc-address-v2|linked|plug-in legacy|per-thread PLUG_IN
// The output has no address, so it has to be the same with and without the preload library.
#include "calls.hpp"
#include "support/graph_calls.hpp"

#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

namespace cu {
CU_DECLARE(GetProcAddress, , const char *, void **, int, uint64_t)
CU_DECLARE(GetProcAddress_v2, , const char *, void **, int, uint64_t, int *)
CU_DECLARE(MemGetAddressRange, _v2, char **, size_t *, char *)
CU_DECLARE(MemsetD8Async, , char *, unsigned char, size_t, Stream)
CU_DECLARE(CtxCreate, _v2, Handle *, unsigned, int)
CU_DECLARE(CtxSynchronize, , void)
CU_DECLARE(DevicePrimaryCtxGetState, , int, unsigned *, int *)
} // namespace cu

namespace {

constexpr size_t KiB = 1 << 10, MiB = 1 << 20, device_size = 6 * MiB, arena_size = 16 * MiB;

Calls find_calls(const std::string &route, bool per_thread, const char *plug_in) {
  Calls calls{};
  if (route == "linked" || route == "plug-in") {
    void *library = dlopen(plug_in, RTLD_NOW | (route == "linked" ? RTLD_GLOBAL : RTLD_LOCAL));
    reinterpret_cast<void (*)(Calls *, bool)>(dlsym(library, "get_calls"))(&calls, per_thread);
    return calls;
  }
  // Like CUDA's runtime, the second form looks itself up first.
  int (*second_form)(const char *, void **, int, uint64_t, int *) = nullptr;
  CU(GetProcAddress_v2("cuGetProcAddress", reinterpret_cast<void **>(&second_form), 12000, 0, nullptr));
  const auto find = [&](const char *name, int version, const char *legacy_symbol, const char *per_thread_symbol) {
    void *found = nullptr;
    if (route == "dlsym") found = cu::symbol(per_thread ? per_thread_symbol : legacy_symbol);
    if (route == "proc-address") CU(GetProcAddress(name, &found, version, per_thread ? 2 : 0));
    if (route == "proc-address-v2") second_form(name, &found, version, per_thread ? 2 : 1, nullptr);
    return found;
  };
#define X(field, name, version, suffix, per_thread_suffix, ...)                                                        \
  calls.field =                                                                                                        \
      reinterpret_cast<int (*)(__VA_ARGS__)>(find(#name, version, #name #suffix, #name #suffix #per_thread_suffix));
  WRAPPED_CALLS(X)
#undef X
  return calls;
}

size_t hash(const char *bytes, size_t size) { return std::hash<std::string_view>()({bytes, size}) % 1000003; }

class Program {
public:
  Program(uint64_t seed, Calls calls, bool per_thread) : random_(seed), calls_(calls), per_thread_(per_thread) {
    arena_ = static_cast<char *>(mmap(nullptr, arena_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    begin_context();
  }

  void step() {
    const size_t kind = below(40);
    if (kind < 5)
      allocate();
    else if (kind < 9)
      register_range();
    else if (kind < 16)
      release();
    else if (kind < 38)
      copy();
    else if (kind < 39)
      read_in_a_child();
    else
      end_context(), begin_context();
    std::puts("");
  }

private:
  struct Range {
    char *start;
    size_t size;
  };

  size_t below(size_t bound) { return random_() % bound; }
  bool one_in(size_t count) { return below(count) == 0; }
  template <class T> T pick(std::initializer_list<T> choices) { return choices.begin()[below(choices.size())]; }
  size_t some_size() {
    return one_in(5) ? pick({KiB, 2 * MiB - 1}) : pick({2 * MiB, 3 * MiB, 2 * MiB + below(2 * MiB)});
  }

  void begin_context() {
    own_context_ = one_in(3);
    own_context_ ? CU(CtxCreate(&context_, 0, 0)) : CU(DevicePrimaryCtxRetain(&context_, 0));
    CU(CtxSetCurrent(context_));
    CU(MemAlloc(reinterpret_cast<cu::DevicePointer *>(&device_), device_size));
    CU(MemHostAlloc(reinterpret_cast<void **>(&window_), MiB, 0));
    for (size_t index = 0; index < 3; index++) CU(StreamCreate(&streams_[index], index == 0 ? 0 : cu::non_blocking));
    CU(MemsetD8Async(device_, 0, device_size, streams_[0]));
    CU(CtxSynchronize());
  }

  void end_context() {
    const bool resets = !own_context_ && one_in(2);
    if (resets) std::printf("reset: %d, ", calls_.reset_primary(0));
    std::printf("end: %d", own_context_ ? calls_.destroy_context(context_) : calls_.release_primary(0));
    for (const Range &block : blocks_)
      std::printf(", mapped %d", msync(block.start, 1, MS_ASYNC) == 0 && !is_reused(block));
    blocks_.clear(), registered_.clear();
    unsigned flags = 0;
    int active = 0;
    CU(DevicePrimaryCtxGetState(0, &flags, &active));
    std::printf(", the primary context is active: %d", active);
  }

  // Whether a freed block's address is now reserved for something else.
  static bool is_reused(const Range &block) {
    int ends[2];
    char first = 0;
    if (pipe(ends) != 0) std::abort();
    const bool holds_data = write(ends[1], block.start, 1) == 1 && read(ends[0], &first, 1) == 1 && first != 0;
    close(ends[0]), close(ends[1]);
    return !holds_data;
  }

  // Makes a call, now and then where it is forbidden. `stream` is the call's own, if it has one.
  int call_somewhere(const std::function<int()> &call, cu::Stream stream = nullptr) {
    int status = -1;
    const size_t place = below(16);
    if (place == 0) {
      std::thread([&] { status = call(); }).join();
      std::printf(" without a context");
    } else if (place == 1 && !stream) {
      std::function<void()> body = [&] { status = call(); };
      CU(LaunchHostFunc(streams_[2], [](void *body) { (*static_cast<std::function<void()> *>(body))(); }, &body));
      CU(StreamSynchronize(streams_[2]));
      std::printf(" in a callback");
    } else if (place < 4) {
      const cu::Stream captured = stream && stream != cu::per_thread && one_in(2) ? stream : streams_[2];
      const int mode = below(3);
      cu::Handle graph = nullptr;
      CU(StreamBeginCapture(captured, mode));
      status = call();
      std::printf(" %s a capture in mode %d, which ends with %d", captured == stream ? "in" : "beside", mode,
                  cu::StreamEndCapture(captured, &graph));
      if (graph) CU(GraphDestroy(graph));
    } else {
      status = call();
    }
    std::printf(": %d", status);
    return status;
  }

  void describe(char *address) {
    char *start = address;
    size_t size = 0;
    unsigned flags = 0;
    const int flags_status = calls_.get_flags(&flags, address),
              range_status = cu::MemGetAddressRange(&start, &size, address);
    std::printf(", flags %d %u, range %d %td %zu", flags_status, flags, range_status, start ? address - start : 0,
                size);
  }

  // No byte is 0, and few are alike.
  void scribble(char *start, size_t size) {
    for (size_t at = 0; at < size; at += 509) std::memset(start + at, 1 + below(255), std::min<size_t>(509, size - at));
  }

  void allocate() {
    const size_t size = one_in(10) ? pick({size_t{0}, size_t{1} << 50}) : some_size();
    const unsigned flags = one_in(5) ? pick({4u, 7u, 64u}) : below(4);
    const bool has_flags = !one_in(4);
    char *block = nullptr;
    std::printf("allocate %zu with flags %d", size, has_flags ? int(flags) : -1);
    call_somewhere(
        [&] { return has_flags ? calls_.host_alloc(&block, size, flags) : calls_.alloc_host(&block, size); });
    if (!block) return;
    describe(block + below(size));
    // The driver reuses small blocks as they are.
    if (size < 2 * MiB || flags & 4) return void(calls_.free_host(block));
    std::printf(", holds %zu", hash(block, size));
    scribble(block, size);
    blocks_.push_back({block, size});
  }

  // Mostly pageable, though parts may be registered.
  char *some_host_memory(size_t size) {
    if (one_in(8) && !blocks_.empty()) return blocks_[below(blocks_.size())].start;
    return arena_ + below(arena_size - size);
  }

  void register_range() {
    size_t size = some_size();
    char *start = some_host_memory(size);
    if (!is_in_arena(start)) size = std::min(size, 2 * MiB);
    const unsigned flags = one_in(8) ? 64 : below(4);
    std::printf("register %zu at %td with flags %u", size, offset_of(start), flags);
    if (call_somewhere([&] { return calls_.host_register(start, size, flags); }) == 0)
      registered_.push_back({start, size});
    describe(start + below(size));
  }

  void release() {
    const bool of_blocks = registered_.empty() || one_in(3), frees = of_blocks != one_in(8);
    std::vector<Range> &ranges = of_blocks ? blocks_ : registered_;
    const size_t index = below(std::max<size_t>(ranges.size(), 1)), inner = one_in(8) ? 512 : 0;
    char *address = ranges.empty() ? pick<char *>({nullptr, arena_ + arena_size - 1}) : ranges[index].start + inner;
    const auto call = [&] { return frees ? calls_.free_host(address) : calls_.host_unregister(address); };
    std::printf("%s %s at offset %zu", frees ? "free" : "unregister",
                ranges.empty() ? "nothing"
                : of_blocks    ? "a block"
                               : "a registration",
                inner);
    const bool released = call_somewhere(call) == 0;
    describe(address);
    if (released) std::printf(", again %d", call());
    if (released && !ranges.empty()) ranges.erase(ranges.begin() + index);
  }

  void read_in_a_child() {
    std::fflush(stdout);
    if (fork() == 0) {
      char *block = nullptr;
      std::printf("a child allocates: %d", calls_.host_alloc(&block, 2 * MiB, 0));
      for (const Range &block : blocks_) std::printf(", reads %zu", hash(block.start, block.size));
      std::fflush(stdout);
      _exit(0);
    }
    int status = -1;
    wait(&status);
    std::printf(", ends with %d", status);
  }

  std::function<int()> linear_copy(char *to, char *from, size_t size, bool up, bool async, cu::Stream stream) {
    const bool generic = one_in(3);
    std::printf(generic ? " generic" : " linear");
    const auto blocking = generic ? calls_.copy : up ? calls_.upload : calls_.download;
    const auto queued = generic ? calls_.copy_async : up ? calls_.upload_async : calls_.download_async;
    return [=] { return async ? queued(to, from, size, stream) : blocking(to, from, size); };
  }

  std::function<int()> copy_of_rows(char *to, char *from, size_t size, bool up, bool async, cu::Stream stream) {
    const size_t pitch = pick({256, 4096, 64 << 10}), width = pitch - pick({0, 16, 33});
    const auto end = [&](char *base, Copy2d::Type type) {
      const size_t x = one_in(16) ? pitch : below(pitch - width + 1);
      return Copy2d::End{x, below(2), one_in(4) ? Copy2d::unified : type, base, base, nullptr, pitch};
    };
    const Copy2d::End source = end(from, up ? Copy2d::host : Copy2d::device);
    const Copy2d copy{source, end(to, up ? Copy2d::device : Copy2d::host), width,
                      std::max<size_t>(size / pitch, 3) - 2};
    std::printf(" as %zu rows of %zu from x %zu to x %zu", copy.height, width, copy.from.x, copy.to.x);
    const auto blocking = one_in(2) ? calls_.copy_2d : calls_.copy_2d_unaligned;
    return [=] { return async ? calls_.copy_2d_async(&copy, stream) : blocking(&copy); };
  }

  std::function<int()> batch_copy(char *to, char *from, size_t size, cu::Stream stream) {
    const size_t count = pick({1, 5, 64});
    std::vector<char *> tos, froms;
    for (size_t index = 0; index < count; index++)
      tos.push_back(to + index * (size / count)), froms.push_back(from + (count - 1 - index) * (size / count));
    std::vector<size_t> sizes(count, size / count);
    BatchAttributes attributes{one_in(10) ? 0 : 1 + int(below(3)), {}, 0};
    const bool old_form = one_in(2);
    std::printf(" as a batch of %zu in order %d", count, attributes.source_order);
    return [=]() mutable {
      size_t first = 0, failed = 7;
      if (!old_form)
        return calls_.batch_13(tos.data(), froms.data(), sizes.data(), count, &attributes, &first, 1, stream);
      const int status =
          calls_.batch_12(tos.data(), froms.data(), sizes.data(), count, &attributes, &first, 1, &failed, stream);
      return std::printf(", index %td", failed), status;
    };
  }

  void copy() {
    const bool up = one_in(2);
    const size_t size = std::max(some_size(), 256 * KiB), form = below(4);
    char *host = some_host_memory(size);
    const size_t host_size = is_in_arena(host) ? size : 2 * MiB, bytes = form >= 2 ? host_size : size;
    // Now and then it runs past the end of the GPU's memory.
    char *device = device_ + (one_in(16) && form < 2 ? device_size - bytes + 1 : below(device_size - size));
    const bool async = form == 3 || one_in(2);
    const cu::Stream stream = async ? pick<cu::Stream>({nullptr, cu::per_thread, streams_[0], streams_[1]}) : nullptr;
    std::printf("%s %zu at %td on stream %d", up ? "upload" : "download", bytes, offset_of(host),
                async ? number_of(stream) : -1);
    char *to = up ? device : host, *from = up ? host : device;
    const auto call = form == 3   ? batch_copy(to, from, bytes, stream)
                      : form == 2 ? copy_of_rows(to, from, bytes, up, async, stream)
                                  : linear_copy(to, from, bytes, up, async, stream);

    // Earlier work on the stream, which a copy that is out of order would meet.
    scribble(host, host_size);
    const cu::Stream actual = stream || !per_thread_ ? stream : cu::per_thread;
    if (one_in(2)) CU(LaunchHostFunc(actual, [](void *) { usleep(3000); }, nullptr));
    if (one_in(2)) CU(MemsetD8Async(device, 1 + below(255), 64 * KiB, actual));

    unsigned flags = 0;
    const bool is_pageable = calls_.get_flags(&flags, host) != 0;
    const int status = call_somewhere(call, actual ? actual : cu::per_thread);
    // Only a batch, or a copy of pinned memory, may use the host's memory after it has returned.
    const bool is_over = status == 0 && form != 3 && (is_pageable || !async);
    if (is_over) up ? scribble(host, host_size) : void(std::printf(", at once %zu", hash(host, host_size)));
    CU(CtxSynchronize());
    std::printf(", the host holds %zu, the GPU %zu", hash(host, host_size), hash_of_device());
  }

  // The pieces are too small to be taken over.
  size_t hash_of_device() {
    size_t sum = 0;
    for (size_t at = 0; at < device_size; at += MiB) {
      cu::check(calls_.download(window_, device_ + at, MiB), "download", __FILE__, __LINE__);
      sum = sum * 31 + hash(window_, MiB);
    }
    return sum;
  }

  bool is_in_arena(const char *address) const { return address >= arena_ && address < arena_ + arena_size; }
  ptrdiff_t offset_of(const char *address) const { return is_in_arena(address) ? address - arena_ : -1; }
  int number_of(cu::Stream stream) const {
    return !stream ? 0 : stream == cu::per_thread ? 1 : stream == streams_[0] ? 2 : 3;
  }

  std::mt19937_64 random_;
  const Calls calls_;
  const bool per_thread_;
  bool own_context_ = false;
  cu::Handle context_ = nullptr;
  // A blocking stream, a non-blocking one, and one for captures and callbacks.
  cu::Stream streams_[3] = {};
  char *arena_ = nullptr, *device_ = nullptr, *window_ = nullptr;
  std::vector<Range> blocks_, registered_;
};

} // namespace

int main(int count, char **arguments) {
  if (count != 6) return 2;
  const bool per_thread = arguments[4] == std::string("per-thread");
  const Calls calls = find_calls(arguments[3], per_thread, arguments[5]);
  CU(Init(0));
  Program program(std::stoull(arguments[1]), calls, per_thread);
  for (int step = std::stoi(arguments[2]); step > 0; step--) program.step(), std::fflush(stdout);
}
