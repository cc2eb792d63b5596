// Gathering or summing the tensor ranks' rows.
#pragma once

#include "../exchange.h"
#include "functions.h"

namespace bedplate::BEDPLATE_LEVEL {

inline void reserve(const Gather&, Scratch&) {}

// Every rank adds in the ranks' order, so all get the same bits, whatever else is in the batch.
inline void run(const Gather& call, Thread& thread) {
  const Exchange& exchange = *call.exchange;
  const Size width = call.x.width, size = call.x.count * width;
  for (Size first = 0; first < size; first += Exchange::kBufferFloats) {
    const Size count = std::min(Exchange::kBufferFloats, size - first);
    const Range own = thread.share_lines(count);
    // Calls visit(row, column, place in a buffer, size) for this thread's part of each row.
    const auto for_runs = [&](auto visit) {
      for (Size at = own.begin; at < own.end;) {
        const Size column = (first + at) % width, run = std::min(width - column, own.end - at);
        visit((first + at) / width, column, at, run);
        at += run;
      }
    };
    const Size turn = exchange.turns(exchange.rank) + 1;
    for_runs([&](Size row, Size column, Size at, Size run) {
      std::copy_n(call.x[row] + column, run, exchange.buffer(exchange.rank, turn) + at);
    });
    thread.wait_for_all();
    if (thread.index == 0) exchange.publish(turn);
    if (exchange.is_broken() || !exchange.wait_for_ranks(turn)) continue;
    for_runs([&](Size row, Size column, Size at, Size run) {
      for (Size rank = 0; rank < exchange.ranks; ++rank) {
        const float* const part = exchange.buffer(rank, turn) + at;
        float* const out = call.out[row] + column + (call.sums ? 0 : rank * width);
        if (call.sums && rank) add_each(out, part, out, run);
        else std::copy_n(part, run, out);
      }
    });
  }
}

}  // namespace bedplate::BEDPLATE_LEVEL
