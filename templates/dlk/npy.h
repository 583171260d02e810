// Reads .npy files of real numbers, in either byte order and either memory order. Trusts nothing in them.
#pragma once

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace npy {

using Shape = std::vector<uint64_t>;

struct Array {
  std::string type;  // NumPy's code, such as f4
  Shape shape;
  std::vector<float> values;  // in C order
};

template <typename T>
float decode(const char* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return float(value);
}

struct Type {
  std::string_view code;
  float (*decode)(const char*);
};

constexpr Type kTypes[] = {{"f4", decode<float>},    {"f8", decode<double>},   {"i1", decode<int8_t>},
                           {"i2", decode<int16_t>},  {"i4", decode<int32_t>},  {"i8", decode<int64_t>},
                           {"u1", decode<uint8_t>},  {"u2", decode<uint16_t>}, {"u4", decode<uint32_t>},
                           {"u8", decode<uint64_t>}, {"b1", decode<uint8_t>}};

// The header, which is a Python dictionary. Each method takes what it reads off the front, and says if it could.
class Header {
 public:
  std::string descr;
  bool is_fortran = false;
  Shape shape;

  bool parse(std::string_view text) {
    rest_ = text;
    if (!take("{")) return false;
    int seen = 0;
    for (std::string key; !take("}"); take(",")) {
      if (!take_string(key) || !take(":")) return false;
      const int bit = key == "descr" ? 1 : key == "fortran_order" ? 2 : key == "shape" ? 4 : 0;
      if (!bit || (seen & bit) || !(bit == 1 ? take_string(descr) : bit == 2 ? take_order() : take_shape()))
        return false;
      seen |= bit;
    }
    return seen == 7;
  }

 private:
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    if (rest_.substr(0, word.size()) != word) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  bool take_string(std::string& value) {
    const char quote = take("'") ? '\'' : take("\"") ? '"' : 0;
    const size_t end = rest_.find(quote);
    if (!quote || end == rest_.npos) return false;
    value = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return true;
  }

  bool take_order() { return (is_fortran = take("True")) || take("False"); }

  bool take_shape() {
    if (!take("(")) return false;
    for (; !take(")"); take(",")) {
      const size_t digits = rest_.find_first_not_of("0123456789");
      if (digits == 0 || digits > 18) return false;
      shape.push_back(std::stoull(std::string(rest_.substr(0, digits))));
      rest_.remove_prefix(digits);
      take("L");  // from Python 2
    }
    return true;
  }

  std::string_view rest_;
};

// Appends up to `size` bytes. Memory grows with what the file has, not with what it claims.
inline bool read_bytes(FILE* file, uint64_t size, std::string& bytes) {
  for (char chunk[4096]; size > 0;) {
    const size_t count = fread(chunk, 1, size_t(std::min<uint64_t>(size, sizeof chunk)), file);
    if (count == 0) return false;
    bytes.append(chunk, count);
    size -= count;
  }
  return true;
}

inline const char* read_header(FILE* file, Header& header) {
  std::string magic, length, text;
  if (!read_bytes(file, 8, magic) || magic.compare(0, 6, "\x93NUMPY") != 0) {
    return "it is not a .npy file; write it with numpy.save";
  }
  if (magic[6] < 1 || magic[6] > 3) return "its .npy version is unknown; write it with numpy.save";
  uint32_t size = 0;
  if (read_bytes(file, magic[6] == 1 ? 2 : 4, length)) memcpy(&size, length.data(), length.size());
  if (!read_bytes(file, size, text) || !header.parse(text)) return "its header is damaged; save a numeric array again";
  return nullptr;
}

// Where a file in Fortran order keeps the value that C order has at `position`.
inline size_t fortran_position(size_t position, const Shape& shape) {
  size_t result = 0;
  for (size_t axis = shape.size(); axis-- > 0; position /= size_t(shape[axis])) {
    result = result * size_t(shape[axis]) + position % size_t(shape[axis]);
  }
  return result;
}

inline const char* read_file(FILE* file, Array& array) {
  Header header;
  if (const char* error = read_header(file, header)) return error;
  const std::string& descr = header.descr;
  array = {descr.substr(descr.find_first_of("<>|=") == 0), header.shape, {}};
  const Type* type = std::find_if(std::begin(kTypes), std::end(kTypes), [&](Type t) { return t.code == array.type; });
  if (type == std::end(kTypes)) return "its type is not supported; save it as float32";
  const size_t width = size_t(type->code[1] - '0');
  size_t size = width;
  for (uint64_t extent : array.shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return "its shape is too large; save it again";
  }
  std::string data;
  if (!read_bytes(file, size, data)) return "it is truncated; save it again";
  if (getc(file) != EOF) return "it holds several arrays, or was copied as text; save or copy it again";
  for (size_t i = 0; i < size / width; ++i) {
    char* bytes = &data[width * (header.is_fortran ? fortran_position(i, array.shape) : i)];
    if (descr[0] == '>') std::reverse(bytes, bytes + width);
    array.values.push_back(type->decode(bytes));
  }
  return nullptr;
}

// Returns null, or what is wrong.
inline const char* read(const char* path, Array& array) {
  FILE* file = fopen(path, "rb");
  if (!file) return strerror(errno);
  const char* error = read_file(file, array);
  if (ferror(file)) error = strerror(errno);
  fclose(file);
  return error;
}

}  // namespace npy
