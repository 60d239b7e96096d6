// One task of quoka.cpp. Included once for each instruction set, with TARGET, kLanes, kVectors and kPairs defined.
#include "products.h"

#include "select.h"

#include "dropped.h"

#include "attend.h"

#include "decode.h"

TARGET void run(const Prefill& p, const Chunk* chunks, int64_t count, int64_t head, int64_t first_mean, const Scratch& scratch) {
  const bool selects = chunks->keep < chunks->past;
  if (selects && p.index.data) score_indexed(p, *chunks, head, scratch);
  else if (selects && chunks->keep > p.sinks + p.window) score_keys(p, chunks, count, head, scratch);
  for (int64_t i = 0; i < count; ++i) {
    const Chunk& chunk = chunks[i];
    const Seen seen = selects ? select(p, chunk, scratch.ranks + i * p.longest, first_mean, scratch) : Seen{};
    for (int64_t first = 0, columns = chunk.count * p.group; first < columns; first += kColumns) {
      const int64_t some = std::min<int64_t>(kColumns, columns - first);
      if (some <= kLanes) attend<1>(p, chunk, head, seen, first, some, scratch);  // a decode
      else attend<kVectors>(p, chunk, head, seen, first, some, scratch);
    }
  }
}
