// The report takes what the library writes.
#include "support/dump.hpp"
#include "support/gpu.hpp"

static std::string report_on_this_process() {
  Folder folder;
  OK(pinned_dump((folder / "dump.json").c_str()));
  CHECK_EQ(std::system(("'" PINNEDCTL "' report " + folder / "dump.json" + " -o - >" + folder / "page").c_str()), 0);
  return contents_of(folder / "page");
}

TEST(report_draws_a_process_with_blocks_in_every_state, CUDA) {
  Pool pool([](auto &config) { config.name = "<b>\xff\xe2\x80\xae\n"; });
  REFUSED(pinned_free_after(pool.acquire(MiB), nullptr), CUDA, "quarantined");
  char *busy = pool.acquire(2 * MiB), *captured = pool.acquire(3 * MiB), *idle = pool.acquire(4 * MiB);
  pool.acquire(5 * MiB);
  pool.release(idle);
  CHECK(cu::use_gpu());
  Lane held, capturing;
  cu::Handle graph = nullptr;
  CU(StreamBeginCapture(capturing, cu::global_mode));
  capturing.upload(captured, MiB);
  OK(pinned_free_after(captured, capturing));
  CU(StreamEndCapture(capturing, &graph));
  held.hold_up();
  OK(pinned_free_after(busy, held));
  const std::string page = report_on_this_process();
  held.finish();
  for (const char *words : {"Quarantined: 1\u00a0MiB", "Waiting on the GPU: 2\u00a0MiB", "In a graph: 3\u00a0MiB",
                            "Cached: ", "In use: 5\u00a0MiB", "<bdi>&lt;b&gt;\ufffd\\u{202e}\\n</bdi>"}) {
    in_case(words);
    CHECK(page.find(words) != std::string::npos);
  }
}

TEST(report_accepts_dumps_that_were_taken_while_threads_work, NO_GPU) {
  Pool pool([](auto &config) { config.keep_bytes = PINNED_KEEP_NONE; });
  std::atomic<bool> done = false;
  on_threads(3, [&](int thread) {
    for (size_t size = 1; thread > 0 && !done; size = size * 7 % (5 * MiB - 1)) {
      for (char *block : {pool.acquire(size), allocate(size)}) OK(pinned_free(block));
    }
    for (int round = 0; thread == 0 && round < 30; round++) CHECK(!report_on_this_process().empty());
    done = true;
  });
}
