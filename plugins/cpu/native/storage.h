// Weights, caches and a step's sequences, tied to the Python arrays that hold their bytes.
#pragma once

#include <nanobind/ndarray.h>

#include <deque>
#include <memory>
#include <vector>

#include "calls.h"
#include "exchange.h"

namespace bedplate {

namespace nb = nanobind;

using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Size matrix_bytes(Format format, Size outputs, Size inputs);

// Which of a coding's optional factors a matrix has: offsets, subscales, zeros and suboffsets.
using Factors = std::array<bool, 4>;

struct StoredCoding {
  StoredCoding(Form form, Size block, Size columns, Element element, int zero, std::array<std::uint8_t, 16> table,
               Factors factors, bool is_paired, std::vector<std::int32_t> positions);
  StoredCoding(const StoredCoding&) = delete;

  const std::vector<std::int32_t> positions;
  Coding coding;
};

struct StoredMatrix {
  StoredMatrix(Format format, Size outputs, Size inputs, Bytes storage);
  StoredMatrix(std::shared_ptr<const StoredCoding> coding, Size outputs, Bytes storage);

  Matrix matrix;
  Bytes storage;
  std::shared_ptr<const StoredCoding> coding;
};

using StoredParts = std::vector<StoredMatrix>;

// Returns their outputs in all. They must have the same inputs.
Size count_outputs(const StoredParts& parts);

struct StoredStack {
  explicit StoredStack(std::vector<StoredParts> members);
  StoredStack(const StoredStack&) = delete;

  Stack stack;

 private:
  const std::vector<StoredParts> stored_;
  std::vector<Matrix> parts_, kinds_;
  std::vector<Parts> members_;
};

// The other ranks stop waiting for this one when it is destroyed.
struct StoredExchange {
  StoredExchange(Bytes storage, Size rank, Size ranks, double timeout_s);
  StoredExchange(const StoredExchange&) = delete;
  ~StoredExchange() { exchange.leave(); }

  const Exchange exchange;
  const Bytes storage;
};

Size kv_layer_bytes(KvKind kind, Element element, Size blocks, Size block_size, Size heads, Size head_size);

struct KvCache {
  KvCache(Size blocks, Size block_size, Size slots);
  KvCache(const KvCache&) = delete;
  void add_paged(KvKind kind, Element element, Size heads, Size head_size, Bytes storage, Size group);
  void add_recurrent(Element element, Size heads, Size groups, Size key_size, Size value_size,
                     Size conv_width, Bytes storage);
  void add_uncached() { layers.emplace_back(); }
  // For whoever writes a scale other than 1 into the storage.
  void note_scales(Size layer);

  const Size blocks, block_size, slots;
  std::vector<std::variant<std::monostate, KvLayer, StateLayer>> layers;
  Size groups = 1;
  std::vector<Bytes> storage;
  std::deque<std::atomic<bool>> uses_scales;  // the paged layers point at these
};

// Where a step's tokens lie in one cache.
struct Sequences {
  using Tables = std::vector<std::vector<std::int32_t>>;

  // Without `group_tables`, which are for the groups after the first, all have the same.
  Sequences(std::shared_ptr<const KvCache> cache, const std::vector<Size>& query_lens,
            const std::vector<Size>& cached_lens, Tables tables, const std::vector<Size>& state_slots,
            std::vector<Tables> group_tables, std::vector<Size> last_visible);
  Sequences(const Sequences&) = delete;

  std::shared_ptr<const KvCache> cache;
  std::vector<Size> last_visible;          // for each token, or none
  std::vector<Tables> tables;              // for each group
  std::vector<std::vector<Piece>> pieces;  // likewise; the costliest first, so that threads finish together
  std::vector<Turn> turns;                 // in that order too; none if the step named no state slots
  Size tokens = 0;
  bool are_all_fresh = true;

  std::span<const Piece> pieces_of(const KvLayer& layer) const { return pieces[pieces.size() > 1 ? layer.group : 0]; }
};

}  // namespace bedplate
