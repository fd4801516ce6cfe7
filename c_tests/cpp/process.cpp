// What the C++ layer tells apart, logs, and does to the whole process.
#include "expect.hpp"

TEST(neither_a_block_nor_a_registration_is_adopted_as_the_other, ANY) {
  pinned::buffer<char> block(MiB);
  char *memory = map_untouched(MiB);
  const pinned::registration range(memory, MiB);
  CHECK_EQ(pinned::query(&block[1]).kind, PINNED_KIND_BLOCK);
  CHECK_EQ(pinned::query(memory + 1).kind, PINNED_KIND_REGISTRATION);
  THROWS(INVALID_ARGUMENT, "is in a block", pinned::registration::adopt(block.data()));
  THROWS(INVALID_ARGUMENT, "is in a registration", pinned::buffer<char>::adopt(memory, MiB));
  CHECK(pinned::stats().in_use_blocks == 1 && pinned::stats().registered_bytes == MiB);
}

TEST(a_destructor_that_cannot_unregister_tells_the_log, SIMS) {
  std::string warnings;
  pinned::registration range(map_untouched(MiB), MiB);
  const auto hear = [](uint32_t level, const char *line, void *heard) {
    if (level == PINNED_LOG_WARNING) *static_cast<std::string *>(heard) += line;
  };
  OK(pinned_set_log_callback(hear, &warnings));
  sim::fail("cuMemHostUnregister", cu::unknown);
  range = {};
  sim::heal();
  OK(pinned_set_log_callback(nullptr, nullptr));
  CHECK(warnings.find("stays registered") != std::string::npos);
}
