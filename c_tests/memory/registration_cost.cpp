// A call on one registration executes as many instructions, and reads as many bytes, however many others there are.
#include "support/gpu.hpp"
#include "support/instructions.hpp"

#include <fstream>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

namespace {

struct Work {
  uint64_t instructions, bytes_read;
};

// Returns 0 if the kernel keeps no such count.
uint64_t bytes_read_so_far() {
  std::string name;
  uint64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> name >> bytes;
  return bytes;
}

Work work_of(const std::function<pinned_status_t()> &call) {
  const uint64_t read_before = bytes_read_so_far();
  const uint64_t instructions = count_instructions([&] { OK(call()); });
  CHECK_LE(instructions, 150000);
  return {instructions, bytes_read_so_far() - read_before};
}

// The work of each call on a registration of `size` bytes at `memory`. The first round fills what is cached.
std::map<std::string, Work> work_of_each_call(char *memory, size_t size, cu::Stream stream) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  const std::pair<const char *, std::function<pinned_status_t()>> calls[] = {
      {"register", [&] { return pinned_register(memory, size, 0); }},
      {"query", [&] { return pinned_query(memory + 1, &info); }},
      {"record_use", [&] { return pinned_record_use(memory + 1, stream); }},
      {"stats", [&] { return pinned_stats(&stats); }},
      {"unregister", [&] { return pinned_unregister(memory); }}};
  for (const auto &[name, call] : calls) OK(call());
  std::map<std::string, Work> work;
  for (const auto &[name, call] : calls) work[name] = work_of(call);
  return work;
}

cu::Stream some_stream() {
  if (!has_cuda()) return nullptr;
  CHECK(cu::use_gpu());
  return Lane(KiB);
}

} // namespace

TEST(ten_times_the_registrations_leave_the_work_of_each_call_as_it_is, NO_GPU) {
  // With a limit, the statistics do not measure the headroom, which would dwarf the rest of their work.
  OK(pinned_set_limit(GiB));
  const cu::Stream stream = some_stream();
  const size_t page = getpagesize(), few = 100, many = 10 * few;
  char *memory = map_untouched((2 * many + 1) * page);
  // The last page comes after all the others in the kernel's list of mappings.
  char *last = memory + 2 * many * page;
  size_t count = 0;
  const auto work_beside = [&](size_t others) {
    for (; count < others; count++) {
      // A guard page keeps each registration in a mapping of its own.
      CHECK(mprotect(memory + (2 * count + 1) * page, page, PROT_NONE) == 0);
      OK(pinned_register(memory + 2 * count * page, page, 0));
    }
    return work_of_each_call(last, page, stream);
  };
  const auto beside_few = work_beside(few);
  for (const auto &[call, work] : work_beside(many)) {
    in_case(call);
    // A search in a deeper tree takes a little longer.
    CHECK_LE(work.instructions, 2 * beside_few.at(call).instructions);
    CHECK_LE(work.bytes_read, 2 * beside_few.at(call).bytes_read);
  }
}
