// One layer's paged cache: [block][KV head] pages, each holding its keys and then its values.
#pragma once

#include "tile.h"

constexpr int BLOCK = std::max(8, LANES);  // tokens in a block; small, so that prefixes share more
constexpr int VALUE_DEPTH = BLOCK / TERMS;

struct Cache {
  float* data;
  const i32* blocks;  // the block tables of all sequences
  i64 heads, head_dim;

  // Sizes are in words. Keys are stored [dimension][token] and values
  // [panel of dimensions][token][PANEL], so that a tile reads either in address order. One spare
  // cache line keeps pages off the same L1 sets.
  i64 key_depth() const { return ceil_div(head_dim, TERMS); }
  i64 value_width() const { return round_up(head_dim, PANEL); }
  i64 page_size() const { return BLOCK * key_depth() + VALUE_DEPTH * value_width() + 16; }

  float* page(i64 table, i64 position, i64 head) const {
    return data + (blocks[table + position / BLOCK] * heads + head) * page_size();
  }
  float* key(i64 table, i64 position, i64 head) const {
    return page(table, position, head) + position % BLOCK;
  }
  float* value(i64 table, i64 position, i64 head) const {
    return page(table, position, head) + BLOCK * key_depth() + position % BLOCK / TERMS * PANEL;
  }
};
