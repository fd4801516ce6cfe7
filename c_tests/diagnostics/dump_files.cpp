// Where a dump goes: files, links and pipes, and what is left when writing fails.
#include "support/dump.hpp"
#include "support/gpu.hpp"

#include <csignal>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

namespace fs = std::filesystem;

TEST(a_dump_replaces_a_file_and_keeps_its_links_and_permissions, NONE) {
  Folder folder;
  const std::string file = folder / "\xff dump.json", link = folder / "link";
  fs::create_symlink("\xff dump.json", link);
  OK(pinned_dump(link.c_str()));
  CHECK(read_dump(contents_of(file))["pools"].items.empty());
  fs::permissions(file, fs::perms(0600));
  allocate(1);
  OK(pinned_dump(link.c_str()));
  CHECK(read_dump(contents_of(file))["pools"].at(0)["name"].text == "default");
  CHECK(fs::is_symlink(link) && fs::status(file).permissions() == fs::perms(0600) && folder.entries() == 2);
}

TEST(a_dump_that_fails_leaves_the_old_file_and_nothing_else, NONE) {
  Folder folder;
  const std::string file = folder / "dump.json";
  std::ofstream(file) << "precious";
  const rlimit small = {100, 100};
  CHECK(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &small) == 0);
  REFUSED(pinned_dump(file.c_str()), IO, "File too large");
  REFUSED(pinned_dump((folder / "new.json").c_str()), IO, "new.json");
  CHECK(contents_of(file) == "precious" && folder.entries() == 1);
}

TEST(a_dump_to_nowhere_is_refused_with_the_cause, NONE) {
  Folder folder;
  REFUSED(pinned_dump(nullptr), INVALID_ARGUMENT, "path is NULL");
  REFUSED(pinned_dump(""), IO, "No such file");
  REFUSED(pinned_dump((folder / "missing/dump.json").c_str()), IO, "No such file");
  REFUSED(pinned_dump((folder / "missing/").c_str()), IO, "missing/");
  REFUSED(pinned_dump((folder / "").c_str()), IO, "Is a directory");
  REFUSED(pinned_dump_fd(open("/dev/full", O_WRONLY)), IO, "No space left");
  for (int fd : {-1, 9999, open("/dev/null", O_RDONLY)}) REFUSED(pinned_dump_fd(fd), INVALID_ARGUMENT, "not open");
  CHECK_EQ(folder.entries(), 0);
  passes_in_child([] { REFUSED(pinned_dump_fd(1), FORKED, "forked"); });
}

TEST(a_dump_to_the_name_of_a_descriptor_goes_through_it, NONE) {
  Folder folder;
  const auto name_of = [](int fd) { return "/dev/fd/" + std::to_string(fd); };
  const int log = open((folder / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  CHECK(write(log, "earlier\n", 8) == 8);
  OK(pinned_dump(name_of(log).c_str()));
  CHECK(write(log, "later", 5) == 5);
  const std::string text = contents_of(folder / "log");
  CHECK(text.substr(0, 8) == "earlier\n" && text.substr(text.size() - 5) == "later");
  CHECK(read_dump(text.substr(8, text.size() - 13))["pools"].items.empty());

  int ends[2];
  char first = 0;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(pinned_dump(name_of(ends[0]).c_str()));
  CHECK(read(ends[1], &first, 1) == 1 && first == '{');
}

TEST(a_dump_to_a_closed_pipe_fails_without_a_signal, NONE) {
  int ends[2];
  CHECK(std::signal(SIGPIPE, SIG_DFL) != SIG_ERR && pipe(ends) == 0 && close(ends[0]) == 0);
  REFUSED(pinned_dump_fd(ends[1]), IO, "Broken pipe");
  sigset_t blocked;
  CHECK(pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 && !sigismember(&blocked, SIGPIPE));
}

TEST(a_dump_that_waits_for_its_reader_holds_up_no_other_thread, ANY) {
  for (int flags : {0, O_NONBLOCK}) {
    int ends[2];
    CHECK(pipe2(ends, flags) == 0);
    std::future<pinned_status_t> dumping;
    {
      Pool pool;
      std::vector<char *> blocks(30000);
      for (char *&block : blocks) block = pool.acquire(1);
      dumping = std::async(std::launch::async, pinned_dump_fd, ends[1]);
      pollfd started = {ends[0], POLLIN, 0};
      CHECK_EQ(poll(&started, 1, 60000), 1);
      for (char *block : blocks) pool.release(block);
    }
    CHECK_EQ(process_stats().held_bytes, 0);
    CHECK(dumping.wait_for(20ms) == std::future_status::timeout);
    auto text = std::async(std::launch::async, contents_of, "/proc/self/fd/" + std::to_string(ends[0]));
    OK(dumping.get());
    CHECK(close(ends[1]) == 0);
    CHECK_EQ(read_dump(text.get())["stats"].number("in_use_blocks"), 30000);
  }
}
