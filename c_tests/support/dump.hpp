// Takes dumps, reads them back, and checks what docs/troubleshooting.md promises of every one.
#pragma once

#include "test.hpp"

// As much of JSON as a dump uses.
struct Json {
  // A string's contents with its escapes left in, or a number, true, false or null.
  std::string text;
  std::vector<Json> items;
  std::vector<std::string> names;

  const Json &operator[](const std::string &name) const;
  const Json &at(size_t place) const;
  uint64_t number(const std::string &name) const { return std::stoull((*this)[name].text, nullptr, 0); }
  // The one item in which `name` is `value`.
  const Json &with(const std::string &name, const std::string &value) const;
};

// It goes when the test passes.
class Folder {
public:
  Folder();
  Folder(const Folder &) = delete;
  ~Folder();
  std::string operator/(const std::string &name) const { return path_ + "/" + name; }
  size_t entries() const;

private:
  std::string path_ = "dump-XXXXXX";
};

std::string contents_of(const std::string &path);
Json read_dump(const std::string &text);
Json take_dump();
// As a dump writes it.
std::string address_of(const void *pointer);
