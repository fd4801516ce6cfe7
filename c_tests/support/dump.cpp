#include "dump.hpp"

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <sys/mman.h>
#include <unistd.h>

namespace {

bool skip_past(const char *&at, char wanted) {
  at += std::strspn(at, " \n");
  return *at == wanted && ++at;
}

Json parse(const char *&at) {
  Json value;
  if (const char end = skip_past(at, '{') ? '}' : skip_past(at, '[') ? ']' : 0) {
    while (!skip_past(at, end)) {
      CHECK(value.items.empty() || skip_past(at, ','));
      if (end == '}') value.names.push_back(parse(at).text), CHECK(skip_past(at, ':'));
      value.items.push_back(parse(at));
    }
    return value;
  }
  const bool quoted = skip_past(at, '"');
  value.text.assign(at, std::strcspn(at, quoted ? "\"" : ",]}"));
  at += value.text.size();
  CHECK(quoted ? *at++ == '"' : !value.text.empty());
  return value;
}

using Runs = std::vector<std::pair<uint64_t, uint64_t>>;

// The addresses that a list covers. It has to be in order.
Runs runs_of(const Json &list) {
  Runs runs;
  for (const Json &item : list.items) {
    const uint64_t start = item.number("address"), end = start + item.number("size");
    CHECK(start < end && (runs.empty() || runs.back().second <= start));
    if (runs.empty() || runs.back().second < start) runs.emplace_back(start, end);
    runs.back().second = end;
  }
  return runs;
}

void check_pool(const Json &pool) {
  const Json &stats = pool["stats"];
  std::map<std::string, uint64_t> bytes, blocks;
  uint64_t requested = 0;
  for (const Json &block : pool["blocks"].items) {
    const std::string &state = block["state"].text;
    bytes[state] += block.number("size"), blocks[state]++;
    if (state != "in_use") continue;
    CHECK_LE(block.number("requested"), block.number("size"));
    requested += block.number("requested");
  }
  CHECK(runs_of(pool["regions"]) == runs_of(pool["blocks"]));
  CHECK_EQ(stats.number("in_use_bytes"), bytes["in_use"]);
  CHECK_EQ(stats.number("in_use_blocks"), blocks["in_use"]);
  CHECK_EQ(stats.number("pending_bytes"), bytes["pending"] + bytes["graph"]);
  CHECK_EQ(stats.number("graph_bytes"), bytes["graph"]);
  CHECK_EQ(stats.number("quarantined_bytes"), bytes["quarantined"]);
  CHECK_EQ(stats.number("cached_bytes"), bytes["free"] + bytes["withheld"] + pool.number("leaving_bytes"));
  CHECK_LE(requested, stats.number("requested_bytes"));
}

} // namespace

const Json &Json::operator[](const std::string &name) const {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail(__FILE__, __LINE__, "there is no field " + name);
  return items[found - names.begin()];
}

const Json &Json::at(size_t place) const { return CHECK(place < items.size()), items[place]; }

const Json &Json::with(const std::string &name, const std::string &value) const {
  const auto has = [&](const Json &item) { return item[name].text == value; };
  if (std::count_if(items.begin(), items.end(), has) != 1) fail(__FILE__, __LINE__, "not one item has " + value);
  return *std::find_if(items.begin(), items.end(), has);
}

Folder::Folder() { CHECK(mkdtemp(path_.data())); }
Folder::~Folder() { std::filesystem::remove_all(path_); }
size_t Folder::entries() const { return std::distance(std::filesystem::directory_iterator(path_), {}); }

std::string contents_of(const std::string &path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

Json read_dump(const std::string &text) {
  CHECK(std::all_of(text.begin(), text.end(), [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); }));
  const char *at = text.c_str();
  const Json dump = parse(at);
  CHECK(std::string(at) == "\n" && dump["format"].text == "pinned-dump" && dump.number("version") == 1);
  uint64_t held = dump.number("leftover_bytes"), registered = 0;
  for (const Json &pool : dump["pools"].items) check_pool(pool), held += pool["stats"].number("held_bytes");
  for (const auto &[start, end] : runs_of(dump["registrations"])) registered += end - start;
  CHECK_EQ(dump["stats"].number("held_bytes"), held);
  CHECK_EQ(dump["stats"].number("registered_bytes"), registered);
  return dump;
}

Json take_dump() {
  const int fd = memfd_create("dump", 0);
  OK(pinned_dump_fd(fd));
  const std::string text = contents_of("/proc/self/fd/" + std::to_string(fd));
  CHECK(close(fd) == 0);
  return read_dump(text);
}

std::string address_of(const void *pointer) {
  std::ostringstream text;
  text << pointer;
  return text.str();
}
