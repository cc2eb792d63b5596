#include "storage.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "require.h"

namespace bedplate {
namespace {

void require_dimensions(std::initializer_list<Size> dimensions) {
  double product = 1;
  for (Size dimension : dimensions) {
    require(dimension >= 1, "a dimension must be positive");
    product *= dimension;
  }
  require(product < 0x1p50, "the dimensions are too large");
}

std::byte* bytes_of(const Bytes& storage, Size size_bytes, Size alignment = alignof(float)) {
  require(Size(storage.size()) == size_bytes, "the storage has the wrong size");
  require(std::uintptr_t(storage.data()) % alignment == 0, "the storage is not aligned");
  return reinterpret_cast<std::byte*>(storage.data());
}

}  // namespace

Size matrix_bytes(Format format, Size outputs, Size inputs) {
  require_dimensions({outputs, inputs});
  require(format != Format::coded, "a coded matrix needs its coding");
  return Matrix{format, outputs, inputs}.size_bytes();
}

StoredMatrix::StoredMatrix(Format format, Size outputs, Size inputs, Bytes storage)
    : matrix{format, outputs, inputs, bytes_of(storage, matrix_bytes(format, outputs, inputs))},
      storage(storage) {}

StoredCoding::StoredCoding(Form form, Size block, Size columns, Element element, int zero,
                           std::array<std::uint8_t, 16> table, Factors factors, bool is_paired,
                           std::vector<std::int32_t> places)
    : positions(std::move(places)), coding{form, block, columns, element, zero, table, is_paired} {
  require_dimensions({block, columns});
  require(block % Coding::kStep == 0 && std::has_single_bit(std::uint64_t(block)) && columns % block == 0,
          "a coded matrix needs whole blocks, each a power of two of steps");
  require(std::ranges::all_of(positions, [&](Size at) { return at >= 0 && at < columns; }),
          "a position is outside the matrix");
  if (!positions.empty()) coding.positions = positions.data();

  const Size float_bytes = kStrip * element_bytes(element), integer_bytes = kStrip * block / group_of(form);
  Size end = float_bytes;
  const auto place = [&](bool is_there, Size size) { return is_there ? std::exchange(end, end + size) : 0; };
  coding.offsets = place(factors[0], float_bytes);
  coding.subscales = place(factors[1], integer_bytes);
  coding.zeros = place(factors[2], integer_bytes);
  coding.suboffsets = place(factors[3], integer_bytes);
  coding.codes = end;
  coding.block_bytes = end + block / Coding::kStep * bits_of(form) * Coding::kLineBytes;
  require(!is_paired || (form == Form::bits2 && coding.subscales), "only the subscales of 2 bits come in pairs");
  require(form != Form::float8 || !coding.has_offsets(), "8-bit floats take no offsets");
}

StoredMatrix::StoredMatrix(std::shared_ptr<const StoredCoding> stored, Size outputs, Bytes storage)
    : storage(storage), coding(std::move(stored)) {
  const Size inputs = coding->positions.empty() ? coding->coding.columns : coding->positions.size();
  require_dimensions({outputs, coding->coding.columns});
  matrix = {Format::coded, outputs, inputs, nullptr, &coding->coding};
  matrix.data = bytes_of(storage, matrix.size_bytes());
}

Size count_outputs(const StoredParts& parts) {
  require(!parts.empty(), "a weight needs a part");
  Size outputs = 0;
  for (const StoredMatrix& part : parts) {
    require(part.matrix.inputs == parts[0].matrix.inputs, "a weight's parts differ in their inputs");
    outputs += part.matrix.outputs;
  }
  return outputs;
}

StoredStack::StoredStack(std::vector<StoredParts> members) : stored_(std::move(members)) {
  require(!stored_.empty(), "a stack needs a member");
  const Size outputs = count_outputs(stored_[0]), inputs = stored_[0][0].matrix.inputs;
  const auto kind_of = [](const Matrix& part) {
    return std::tuple(part.format, part.columns(), part.coding ? part.coding->form : Form{});
  };
  for (const StoredParts& member : stored_) {
    require(count_outputs(member) == outputs && member[0].matrix.inputs == inputs, "a stack's members differ in shape");
    for (const StoredMatrix& part : member) {
      parts_.push_back(part.matrix);
      if (std::ranges::find(kinds_, kind_of(part.matrix), kind_of) == kinds_.end()) kinds_.push_back(part.matrix);
    }
  }
  const Matrix* first = parts_.data();
  for (const StoredParts& member : stored_) members_.emplace_back(std::exchange(first, first + member.size()), member.size());
  stack = {outputs, inputs, members_, kinds_};
}

StoredExchange::StoredExchange(Bytes storage, Size rank, Size ranks, double timeout_s)
    : exchange{reinterpret_cast<std::byte*>(storage.data()), rank, ranks, timeout_s}, storage(storage) {
  require_dimensions({ranks, Exchange::kRankBytes});
  require(rank >= 0 && rank < ranks, "there is no such rank");
  bytes_of(storage, ranks * Exchange::kRankBytes, kCacheLine);
}

Size kv_layer_bytes(KvKind kind, Element element, Size blocks, Size block_size, Size heads, Size head_size) {
  require_dimensions({blocks, block_size, heads, head_size});
  require(block_size % kStrip == 0, "the block size must be a multiple of the strip");
  require(kind != KvKind::latent || heads == 1, "a latent cache has one head");
  return KvLayer{kind, element, blocks, block_size, heads, head_size}.size_bytes();
}

KvCache::KvCache(Size blocks, Size block_size, Size slots) : blocks(blocks), block_size(block_size), slots(slots) {
  require_dimensions({blocks, block_size});
  require_dimensions({slots});
}

void KvCache::add_paged(KvKind kind, Element element, Size heads, Size head_size, Bytes bytes, Size group) {
  const Size least = kv_layer_bytes(kind, element, blocks, block_size, heads, head_size) / blocks;
  const Size stride = std::max(least, Size(bytes.size()) / blocks / 4 * 4);
  std::byte* const data = bytes_of(bytes, stride * blocks);
  require(group >= 0 && group < 1 << 20, "there is no such group");
  groups = std::max(groups, group + 1);
  layers.push_back(
      KvLayer{kind, element, blocks, block_size, heads, head_size, data, &uses_scales.emplace_back(), group, stride});
  storage.push_back(bytes);
}

void KvCache::note_scales(Size layer) {
  const KvLayer* const paged = std::get_if<KvLayer>(&layers.at(layer));
  require(paged && paged->uses_scales, "the layer has no blocks");
  *paged->uses_scales = true;
}

void KvCache::add_recurrent(Element element, Size heads, Size groups, Size key_size, Size value_size,
                            Size conv_width, Bytes bytes) {
  // Without keys there is no matrix, and only the values are convolved.
  require_dimensions({slots, heads, key_size ? key_size : 1, value_size, conv_width - 1});
  require(groups >= 1 && heads % groups == 0, "each group needs whole heads");
  StateLayer layer{element, slots, heads, groups, key_size, value_size, conv_width};
  layer.data = bytes_of(bytes, layer.size_bytes(), element_bytes(element));
  layers.push_back(layer);
  storage.push_back(bytes);
}

namespace {

std::vector<Piece> cut_into_pieces(const KvCache& cache, const std::vector<Size>& query_lens,
                                   const std::vector<Size>& cached_lens, const Sequences::Tables& tables,
                                   const std::vector<Size>& last_visible) {
  require(query_lens.size() == tables.size() && cached_lens.size() == tables.size(),
          "each sequence needs a query length, a cached length and a block table");
  std::vector<Piece> pieces;
  Size first_row = 0;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const Size fresh = query_lens[i], cached = cached_lens[i];
    require(fresh >= 1 && cached >= 0, "a sequence needs a new token, and no negative length");
    require(fresh <= Size(tables[i].size()) * cache.block_size - cached, "a block table is too short for its sequence");
    for (Size block = 0; block < divide_up(cached + fresh, cache.block_size); ++block) {
      require(tables[i][block] >= 0 && tables[i][block] < cache.blocks, "a block is outside the cache");
    }
    if (!last_visible.empty()) {
      require(first_row + fresh <= Size(last_visible.size()), "each token needs its last visible position");
      const std::span own(last_visible.data() + first_row, fresh);
      bool fits = std::ranges::is_sorted(own) && own.back() < cached + fresh;
      for (Size token = 0; token < fresh; ++token) fits &= own[token] >= cached + token;
      require(fits, "a token must see itself, all that an earlier one sees, and nothing beyond the step");
    }
    for (Size done = 0; done < fresh; done += Piece::kMostTokens) {
      const Size count = std::min(Piece::kMostTokens, fresh - done);
      pieces.push_back({first_row + done, cached + done, count, tables[i].data(), cached + fresh,
                        last_visible.empty() ? nullptr : last_visible.data() + first_row + done});
    }
    first_row += fresh;
  }
  std::ranges::stable_sort(pieces, std::greater{}, [](const Piece& piece) {
    return piece.tokens * (piece.first_position + piece.tokens);
  });
  return pieces;
}

}  // namespace

Sequences::Sequences(std::shared_ptr<const KvCache> kv_cache, const std::vector<Size>& query_lens,
                     const std::vector<Size>& cached_lens, Tables block_tables, const std::vector<Size>& state_slots,
                     std::vector<Tables> group_tables, std::vector<Size> last)
    : cache(std::move(kv_cache)), last_visible(std::move(last)), tables(std::move(group_tables)) {
  tables.insert(tables.begin(), std::move(block_tables));
  require(tables.size() == 1 || Size(tables.size()) >= cache->groups, "each group needs its block tables");
  for (const Tables& of_group : tables) pieces.push_back(cut_into_pieces(*cache, query_lens, cached_lens, of_group, last_visible));
  require(state_slots.empty() || state_slots.size() == query_lens.size(), "each sequence needs a state slot");
  for (std::size_t i = 0; i < query_lens.size(); ++i) {
    if (!state_slots.empty()) {
      require(state_slots[i] >= 0 && state_slots[i] < cache->slots, "a state slot is outside the cache");
      turns.push_back({tokens, query_lens[i], state_slots[i], cached_lens[i] == 0});
    }
    tokens += query_lens[i];
    are_all_fresh &= cached_lens[i] == 0;
  }
  std::ranges::stable_sort(turns, std::greater{}, &Turn::tokens);
}

}  // namespace bedplate
