// Reads the header of a safetensors file. The file is a length of 8 bytes, that much JSON, and the tensors' data.
#pragma once

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <sys/stat.h>
#include <tuple>
#include <unistd.h>
#include <vector>

namespace safetensors {

struct Tensor {
  std::string name, dtype;
  std::vector<uint64_t> shape;
  uint64_t offset = 0, size = 0; // in bytes, from the start of the file
};

// As a JSON string, so that no name can break a line.
inline std::string quote(std::string_view text) {
  std::string out = "\"";
  for (unsigned char c : text) {
    if (c == '"' || c == '\\') out += '\\';
    if (c < ' ') out += c < 16 ? "\\u000" : "\\u001";
    out += c < ' ' ? "0123456789abcdef"[c % 16] : char(c);
  }
  return out + '"';
}

namespace detail {

using std::to_string;

[[noreturn]] inline void refuse(const std::string &why) { throw std::runtime_error(why); }

// Walks over JSON. The caller says what has to come next, so no tree is built.
class Json {
public:
  explicit Json(std::string_view text) : text_(text) {}

  // member(key) and element() read one value each.
  template <class Member> void object(Member member) {
    list('{', '}', [&] {
      const std::string key = string();
      expect(':');
      member(key);
    });
  }
  template <class Element> void array(Element element) { list('[', ']', element); }

  std::vector<uint64_t> integers() {
    std::vector<uint64_t> values;
    array([&] {
      peek();
      const auto [end, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), values.emplace_back());
      if (error == std::errc::result_out_of_range) fail("a number overflows 64 bits");
      if (error != std::errc()) fail("expected an unsigned integer");
      if (text_[at_] == '0' && end > &text_[at_] + 1) fail("a number has a leading zero");
      at_ = end - text_.data();
    });
    return values;
  }

  std::string string() {
    expect('"');
    std::string out;
    for (unsigned char c; (c = next()) != '"';) {
      if (c < ' ') fail("a string has a control character");
      if (c < 0x80 && c != '\\')
        out += char(c);
      else
        append_utf8(out, c == '\\' ? escape() : multibyte(c));
    }
    return out;
  }

  // Passes over any value. Numbers and literals are not looked into.
  void skip(int depth = 0) {
    if (depth > 64) fail("it is nested too deeply");
    if (peek() == '{') return object([&](const std::string &) { skip(depth + 1); });
    if (peek() == '[') return array([&] { skip(depth + 1); });
    if (peek() == '"') return void(string());
    const size_t end = std::min(text_.find_first_not_of("+-.0123456789Eaeflnrstu", at_), text_.size());
    if (end == at_) fail("expected a value");
    at_ = end;
  }

  void finish() {
    if (peek() != -1) fail("expected only spaces after the JSON");
  }

private:
  [[noreturn]] void fail(const std::string &why) const {
    refuse("the header is damaged near byte " + to_string(8 + at_) + ": " + why);
  }

  // What follows any whitespace, or -1 at the end.
  int peek() {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    return at_ < text_.size() ? uint8_t(text_[at_]) : -1;
  }
  bool take(char c) { return peek() == c && ++at_; }
  void expect(char c) {
    if (!take(c)) fail(std::string("expected '") + c + "'");
  }
  unsigned char next() {
    if (at_ == text_.size()) fail("a string has no end");
    return text_[at_++];
  }

  template <class Item> void list(char open, char close, Item item) {
    expect(open);
    if (take(close)) return;
    do item();
    while (take(','));
    expect(close);
  }

  static bool is_surrogate(uint32_t code) { return code >= 0xd800 && code < 0xe000; }

  uint32_t hex4() {
    const char digits[] = {char(next()), char(next()), char(next()), char(next())};
    uint32_t code = 0;
    if (std::from_chars(digits, digits + 4, code, 16).ptr != digits + 4) fail("a string has a bad escape");
    return code;
  }

  // The code point after a backslash.
  uint32_t escape() {
    const char c = next();
    if (const size_t i = std::string_view("\"\\/bfnrt").find(c); i < 8) return "\"\\/\b\f\n\r\t"[i];
    if (c != 'u') fail("a string has a bad escape");
    const uint32_t high = hex4();
    if (!is_surrogate(high)) return high;
    const uint32_t low = high < 0xdc00 && next() == '\\' && next() == 'u' ? hex4() : 0;
    if (low < 0xdc00 || !is_surrogate(low)) fail("a string has half of a surrogate pair");
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
  }

  static int continuation_bytes(uint32_t code) { return (code >= 0x80) + (code >= 0x800) + (code >= 0x10000); }

  // The code point whose UTF-8 starts with this byte.
  uint32_t multibyte(unsigned char first) {
    const int more = 1 + (first >= 0xe0) + (first >= 0xf0);
    uint32_t code = first & 0x7f >> (more + 1);
    bool valid = first >= 0xc0 && first < 0xf8;
    for (int i = 0; valid && i < more; i++) {
      const unsigned char c = next();
      valid = c >> 6 == 2;
      code = code << 6 | (c & 0x3f);
    }
    if (!valid || continuation_bytes(code) != more || is_surrogate(code) || code > 0x10ffff)
      fail("a string is not UTF-8");
    return code;
  }

  static void append_utf8(std::string &out, uint32_t code) {
    int more = continuation_bytes(code);
    out += char("\x00\xc0\xe0\xf0"[more] | code >> 6 * more);
    while (more--) out += char(0x80 | (code >> 6 * more & 0x3f));
  }

  std::string_view text_;
  size_t at_ = 0;
};

// 0 for a dtype that the format does not have.
inline uint64_t bits_of(const std::string &dtype) {
  static const std::pair<uint64_t, std::set<std::string>> widths[] = {
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "U8", "I8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"}},
      {16, {"U16", "I16", "F16", "BF16"}},
      {32, {"U32", "I32", "F32"}},
      {64, {"U64", "I64", "F64", "C64"}},
  };
  for (const auto &[bits, dtypes] : widths)
    if (dtypes.count(dtype)) return bits;
  return 0;
}

inline Tensor parse_tensor(Json &json, const std::string &name, uint64_t data_start, uint64_t data_size) {
  Tensor tensor;
  tensor.name = name;
  std::vector<uint64_t> offsets;
  bool has_shape = false;
  json.object([&](const std::string &key) {
    has_shape |= key == "shape";
    if (key == "dtype")
      tensor.dtype = json.string();
    else if (key == "shape")
      tensor.shape = json.integers();
    else if (key == "data_offsets")
      offsets = json.integers();
    else
      json.skip();
  });

  auto fail = [&](const std::string &why) { refuse("tensor " + quote(name) + " " + why); };
  if (tensor.dtype.empty() || !has_shape || offsets.size() != 2) fail("needs a dtype, a shape and two data_offsets");
  const uint64_t begin = offsets[0], end = offsets[1];
  if (begin > end) fail("has reversed offsets, " + to_string(begin) + " and " + to_string(end));
  if (end > data_size)
    fail("passes the end of the file, which may be truncated: it ends at " + to_string(end) + " of " +
         to_string(data_size) + " bytes of data");
  tensor.offset = data_start + begin;
  tensor.size = end - begin;

  uint64_t bits = bits_of(tensor.dtype);
  if (bits == 0) fail("has the unknown dtype " + quote(tensor.dtype));
  for (uint64_t extent : tensor.shape)
    if (__builtin_mul_overflow(bits, extent, &bits)) fail("has a shape that overflows 64 bits");
  if (bits % 8 != 0) fail("has a dtype and shape that do not fill whole bytes");
  if (bits / 8 != tensor.size)
    fail("has " + to_string(tensor.size) + " bytes, but its dtype and shape need " + to_string(bits / 8));
  return tensor;
}

inline std::string read_at(int fd, uint64_t offset, size_t size) {
  std::string bytes(size, '\0');
  for (size_t done = 0; done < size;) {
    const ssize_t got = pread(fd, &bytes[done], size - done, offset + done);
    if (got == 0) refuse("the file was truncated while it was read");
    if (got < 0 && errno != EINTR) refuse(std::string("cannot read the header: ") + std::strerror(errno));
    if (got > 0) done += got;
  }
  return bytes;
}

} // namespace detail

// The tensors in the order of their data. Throws std::runtime_error for a bad file. fd must not have O_DIRECT yet.
inline std::vector<Tensor> read_header(int fd) {
  using namespace detail;
  struct stat status;
  if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) refuse("it is not a regular file");
  const uint64_t file_size = status.st_size;
  if (file_size == 0) refuse("the file is empty");
  if (file_size < 8) refuse("the file is truncated: it ends within the header's length");

  uint64_t length = 0, shift = 0;
  for (unsigned char c : read_at(fd, 0, 8)) length |= uint64_t{c} << 8 * shift++;
  if (length > 100'000'000)
    refuse("the header's length is " + to_string(length) + " bytes, above the format's 100 MB; is it safetensors?");
  const uint64_t data_start = 8 + length;
  if (data_start > file_size)
    refuse("the file is truncated: its header ends at " + to_string(data_start) + " of " + to_string(file_size) +
           " bytes");

  const std::string text = read_at(fd, 8, length);
  Json json(text);
  std::vector<Tensor> tensors;
  std::set<std::string> names;
  json.object([&](const std::string &name) {
    if (!names.insert(name).second) refuse("the header names " + quote(name) + " twice");
    if (name == "__metadata__") return json.skip();
    tensors.push_back(parse_tensor(json, name, data_start, file_size - data_start));
  });
  json.finish();

  // The format has each byte of the data belong to exactly one tensor.
  std::sort(tensors.begin(), tensors.end(), [](const Tensor &a, const Tensor &b) {
    return std::tie(a.offset, a.size, a.name) < std::tie(b.offset, b.size, b.name);
  });
  uint64_t end = data_start;
  for (const Tensor &tensor : tensors) {
    if (tensor.offset != end)
      refuse("tensor " + quote(tensor.name) + (tensor.offset < end ? " overlaps another" : " follows a gap"));
    end += tensor.size;
  }
  if (end != file_size) refuse("the file's last " + to_string(file_size - end) + " bytes belong to no tensor");
  return tensors;
}

} // namespace safetensors
