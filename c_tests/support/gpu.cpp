#include "gpu.hpp"

#include <sys/wait.h>
#include <unistd.h>

Lane::Lane(size_t bytes, cu::Stream handle, bool) : stream(handle) {
  void *flags = nullptr;
  CU(MemHostAlloc(&flags, flag_count * sizeof *flags_, 3));
  flags_ = static_cast<uint32_t *>(flags);
  CU(MemAlloc(&buffer, bytes));
}

Lane::Lane(size_t bytes, unsigned flags) : Lane(bytes, nullptr, true) { CU(StreamCreate(&stream, flags)); }

void Lane::hold_up() {
  volatile uint32_t *flag = &flags_[++holds_ % flag_count];
  *flag = 0;
  kernel_.launch(flag, stream);
}

void Lane::resume() { __atomic_store_n(&flags_[holds_ % flag_count], 1, __ATOMIC_RELEASE); }

void Lane::finish() {
  resume();
  CU(StreamSynchronize(stream));
}

void Lane::upload(const void *block, size_t size, size_t offset) const {
  CU(MemcpyHtoDAsync(buffer + offset, block, size, stream));
}

bool Lane::received(size_t size, uint64_t seed, size_t offset) const {
  std::vector<char> bytes(size);
  CU(MemcpyDtoHAsync(bytes.data(), buffer + offset, size, stream));
  CU(StreamSynchronize(stream));
  return holds(bytes.data(), size, seed);
}

bool eventually(const std::function<bool()> &condition) {
  for (const auto end = std::chrono::steady_clock::now() + 10s; !condition(); std::this_thread::sleep_for(1ms))
    if (std::chrono::steady_clock::now() > end) return false;
  return true;
}

pinned_status_t acquire_within(pinned_pool_t *pool, size_t size, uint64_t timeout_us, void **block) {
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.timeout_us = timeout_us;
  return pinned_pool_acquire_with(pool, size, &options, block);
}

Ending in_child(const std::function<void()> &body) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    alarm(60);
    body();
    std::exit(0);
  }
  close(ends[1]);
  Ending ending{-1, ""};
  char chunk[512];
  for (ssize_t size; (size = read(ends[0], chunk, sizeof chunk)) > 0;) ending.output.append(chunk, size);
  close(ends[0]);
  CHECK(waitpid(child, &ending.status, 0) == child);
  return ending;
}

void passes_in_child(const std::function<void()> &body) {
  const Ending ending = in_child(body);
  if (ending.status != 0 || !ending.output.empty())
    fail(__FILE__, __LINE__, "a child ended with status " + std::to_string(ending.status) + ": " + ending.output);
}

std::future<pinned_status_t> start_waiting(const Pool &pool, size_t size, void **block, uint64_t timeout_us) {
  const uint64_t waits = pool.stats().waits;
  auto waiter = std::async(std::launch::async, [=, &pool] { return acquire_within(pool, size, timeout_us, block); });
  CHECK(eventually([&] { return pool.stats().waits > waits; }));
  return waiter;
}
