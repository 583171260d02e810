// Looks 8-bit codes up in a table of 256 bytes, a whole vector of them at a time.
#pragma once

#include "tile.h"

namespace {
namespace ck {

// The table is indexed by a code's bits. Its entries are of type Entry, and are widened if the destination is wider.
template <class Entry, int N, class To, class From>
void translate(Count<N>, To* to, const From* from, const ByteTable& table) {
  U8 codes{};
  __builtin_memcpy(&codes, from, N);
  codes = table[codes];
  if constexpr (sizeof(To) == 1) {
    store_bytes<N>(to, codes);
  } else {
    typedef Entry Entries __attribute__((vector_size(sizeof(U8))));
    typedef To Widened __attribute__((vector_size(sizeof(U8) * sizeof(To))));
    const Widened widened = __builtin_convertvector(Entries(codes), Widened);
    __builtin_memcpy(to, &widened, N * sizeof(To));
  }
}

}  // namespace ck
}  // namespace
