// One layer's paged cache: [block][KV head] pages, each holding its keys and then its values.
//
// Keys are stored [dimension][token] and values [panel of dimensions][token][PANEL], so that a tile
// reads either in address order. An entry is a term of a word, or an e4m3 code in its place.
#pragma once

#include <type_traits>

#include "amx.h"
#include "eight_bits.h"

// Tokens in a block: few, so that prefixes share more, but enough for a vector or a step of AMX.
constexpr int BLOCK = HAS_AMX ? PANEL : std::max(8, LANES);
constexpr int VALUE_DEPTH = BLOCK / TERMS;

enum Part { KEYS, VALUES };

// From PANEL dimensions of a block's keys to a panel of values. Both are matrices of cells, a cell
// being TERMS dimensions of TERMS tokens. Zipping a matrix's halves together once for each bit of
// its row number transposes it, in loops that compilers turn into shuffles.
inline void keys_to_values(float* values, const float* keys) {
  using Cell = std::conditional_t<TERMS == 1, uint32_t, uint64_t>;
  constexpr int CELLS = PANEL / TERMS * VALUE_DEPTH;
  Cell cells[CELLS], zipped[CELLS];
  std::memcpy(cells, keys, sizeof cells);
  if constexpr (TERMS == 2)
    for (Cell& cell : cells) {
      const uint64_t difference = (cell ^ cell >> 16) & 0xffff0000;  // of the two middle terms
      cell ^= difference | difference << 16;
    }
  UNROLL for (int rows = PANEL / TERMS; rows > 1; rows /= 2) {
    for (int i = 0; i < CELLS / 2; i++) {
      zipped[2 * i] = cells[i];
      zipped[2 * i + 1] = cells[CELLS / 2 + i];
    }
    std::memcpy(cells, zipped, sizeof cells);
  }
  std::memcpy(values, cells, sizeof cells);
}

struct Cache {
  void* data;
  const i32* blocks;  // the block tables of all sequences
  i64 heads;
  i64 head_dim;
  i64 latent;  // if not 0, a value is this many of its key's first dimensions, and is not stored
  i64 fp8;

  i64 value_dim() const { return latent ? latent : head_dim; }
  i64 key_depth() const { return ceil_div(head_dim, TERMS); }

  // Of one block, as a tile reads it.
  i64 words(Part part) const {
    if (part == VALUES) return VALUE_DEPTH * round_up(value_dim(), PANEL);
    return BLOCK * (latent ? round_up(head_dim, PANEL) / TERMS : key_depth());
  }

  i64 bytes(Part part) const { return words(part) * (fp8 ? TERMS : sizeof(float)); }

  // One spare cache line keeps pages off the same L1 sets.
  i64 page_bytes() const { return round_up(bytes(KEYS) + (latent ? 0 : bytes(VALUES)), 64) + 64; }

  // Where the block that holds `position` keeps its keys or its values.
  void* find(Part part, i64 table, i64 position, i64 head) const {
    const i64 page = blocks[table + position / BLOCK] * heads + head;
    const i64 offset = part == VALUES && !latent ? bytes(KEYS) : 0;
    return static_cast<char*>(data) + page * page_bytes() + offset;
  }

  bool tiles_can_read(Part part) const { return !fp8 && (part == KEYS || !latent); }

  // For a part that they cannot: makes its words from what `find` gave.
  void copy(Part part, float* to, const void* stored) const {
    if (part == KEYS || !latent) return widen_e4m3(to, stored, words(part));
    const float* keys = static_cast<const float*>(stored);
    if (fp8) {
      widen_e4m3(to, stored, words(VALUES));
      keys = to;
    }
    for (i64 i = 0; i < words(VALUES); i += PANEL * VALUE_DEPTH) keys_to_values(to + i, keys + i);
  }

  // A key has a word in every line of its block's keys, and `store` would wait for each in turn.
  void prepare_store(i64 table, i64 position, i64 head) const {
    prefetch<true>(find(KEYS, table, position, head), bytes(KEYS));
  }

  // A latent cache does not read `value`.
  void store(i64 table, i64 position, i64 head, const float* key, const float* value) const {
    if (fp8) return store_as<uint8_t>(table, position, head, key, value);
    store_as<TermBits>(table, position, head, key, value);
  }

 private:
  // Up to PANEL entries, padded with zero to whole words.
  static void encode(TermBits* entries, const float* x, i64 count) {
    float words[PANEL];
    narrow(words, x, count);
    std::memcpy(entries, words, PANEL * sizeof(TermBits));
  }

  static void encode(uint8_t* entries, const float* x, i64 count) {
    for (i64 i = 0; i < PANEL; i += LANES)
      store_low_bytes(entries + i, (Ints)e4m3_codes(load_some(x + i, count - i)));
  }

  template <class Entry>
  void store_as(i64 table, i64 position, i64 head, const float* key, const float* value) const {
    const i64 token = position % BLOCK;
    Entry* keys = static_cast<Entry*>(find(KEYS, table, position, head)) + token * TERMS;
    Entry* values = static_cast<Entry*>(find(VALUES, table, position, head));
    values += token / TERMS * PANEL * TERMS + token % TERMS;
    Entry entries[PANEL];
    for (i64 d = 0; d < head_dim; d += PANEL) {
      const i64 count = std::min<i64>(PANEL, head_dim - d);
      encode(entries, key + d, count);
      for (i64 i = 0; i < count; i += TERMS)
        std::memcpy(keys + (d + i) * BLOCK, entries + i, TERMS * sizeof(Entry));
      if (latent) continue;
      encode(entries, value + d, count);
      for (i64 i = 0; i < count; i++) values[d * BLOCK + i * TERMS] = entries[i];
    }
  }
};
