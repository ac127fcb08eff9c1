// A token's results are bit-identical whatever its batch, its pages and the threads. The op suite checks their values.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "turbo/backends/cpu/backend.h"
#include "turbo/backends/cpu/kernels.h"

namespace turbo::cpu {
namespace {

using Floats = std::vector<float>;

Floats normal(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

testing::AssertionResult identical(const Floats& found, const Floats& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(found.at(i)) || std::memcmp(&found[i], &expected[i], sizeof(float)) != 0) {
      return testing::AssertionFailure() << "element " << i << " is " << found[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

// A back end, and buffers that live as long as it does. Its memory is the host's.
class Cpu {
 public:
  Cpu(const char* isa, int threads) {
    const char* outer = std::getenv("TURBO_ISA");
    const std::string saved = outer ? outer : "";
    setenv("TURBO_ISA", isa, 1);
    backend_ = make_cpu_backend(threads, Checks::on);
    setenv("TURBO_ISA", saved.c_str(), 1);
    EXPECT_EQ(backend_->name(), std::string("cpu ") + isa);
    backend_->prepare({1024, 16, 1024, 32, kMaxHeadDim, 1, 1024, 1 << 20, threads});
  }

  Backend* operator->() { return backend_.get(); }
  void run(const Op& op) { backend_->run(op, backend_->stream()); }

  Tensor poisoned(DType dtype, int64_t rows, int64_t columns) {
    const Tensor tensor =
        *buffers_.emplace_back(backend_->allocator().allocate("test", dtype, rows, columns, backend_->stream()));
    std::memset(tensor.data, kPoison, tensor.bytes());
    return tensor;
  }

  template <class T>
  Tensor table(const std::vector<T>& values, int64_t rows) {
    const DType dtype = std::is_same_v<T, float> ? DType::f32 : DType::i32;
    const Tensor tensor = poisoned(dtype, rows, values.size() * sizeof(T) / size_of(dtype) / rows);
    std::memcpy(tensor.data, values.data(), tensor.bytes());
    return tensor;
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
};

class Invariance : public testing::TestWithParam<const char*> {
  void SetUp() override {
    if (choose_kernels(GetParam()).isa != std::string(GetParam())) GTEST_SKIP() << "no " << GetParam() << " here";
  }
};

Matrix random_matrix(Cpu& cpu, const MatrixShape& shape) {
  const MatrixFormat& format = shape.format;
  const int64_t groups = format.quantized() ? shape.columns / format.group : shape.columns;
  Floats floats = normal(shape.rows * groups, 1), narrowed(floats.size());
  for (float& value : floats) value = std::ldexp(value, -4 - format.bits);
  narrow(floats.data(), narrowed.data(), format.dtype, floats.size());
  const Tensor float_table = Tensor::host(narrowed.data(), format.dtype, shape.rows, groups);
  std::vector<uint8_t> integers(shape.rows * shape.columns), zeros(shape.rows * groups);
  std::mt19937 random(2);
  for (uint8_t& byte : integers) byte = random() & (format.fp8 ? 0xfe : 0xff);  // no NaN
  for (uint8_t& zero : zeros) zero = random() % (1 << format.bits);
  const Floats bias = normal(shape.rows, 3);

  HostMatrix host{shape, float_table, {}, {}, Tensor::host(bias.data(), DType::f32, shape.rows, 1)};
  if (format.quantized()) {
    host.weight = Tensor::host(integers.data(), DType::u8, shape.rows, shape.columns * format.bits / 8);
    host.scales = float_table;
    if (format.zeros) host.zeros = Tensor::host(zeros.data(), DType::u8, shape.rows, groups);
  }
  Matrix matrix = cpu->create_matrix("matrix", shape);
  cpu->write_rows(matrix, host);
  return matrix;
}

// Multiplies the same tokens, a chunk at a time. The chunks' sizes go round `sizes`.
Floats linear_in_chunks(Cpu cpu, const MatrixShape& shape, Epilogue epilogue, const std::vector<int64_t>& sizes) {
  constexpr int64_t kTokens = kBlockTokens + 7;
  const Matrix matrix = random_matrix(cpu, shape);
  const int64_t stride = round_up(shape.rows, 4), width = epilogue == Epilogue::swiglu ? shape.rows / 2 : shape.rows;
  const Tensor x = cpu.table(normal(kTokens * shape.columns, 4), kTokens);
  const Tensor out = cpu.table(normal(kTokens * stride, 5), kTokens);
  for (int64_t first = 0, chunk = 0, count = 0; first < kTokens; first += count, ++chunk) {
    count = std::min(sizes[chunk % sizes.size()], kTokens - first);
    cpu.run(Linear{x.slice_rows(first, count), &matrix, epilogue, out.slice_rows(first, count).slice_columns(0, width),
                   2, 0.5});
  }
  return {out.as<float>(), out.as<float>() + out.size()};
}

TEST_P(Invariance, LinearIgnoresBatchAndThreads) {
  const std::pair<MatrixShape, Epilogue> cases[] = {
      {{38, 264, {DType::f32}}, Epilogue::swiglu_onto},
      {{101, 72, {DType::f16}}, Epilogue::store},
      {{310, 264, {DType::bf16}}, Epilogue::swiglu},
      {{275, 288, {DType::f16, 4, 32, true}}, Epilogue::add},
      {{34, 384, {DType::f32, 4, 128, false}}, Epilogue::swiglu},
      {{145, 320, {DType::bf16, 8, 64, true}}, Epilogue::store},
      {{70, 640, {DType::f16, 8, 32, false}}, Epilogue::gelu},
      {{49, 384, {DType::f32, 8, 128, false, true}}, Epilogue::gelu_tanh},
  };
  for (const auto& [shape, epilogue] : cases) {
    SCOPED_TRACE(testing::Message() << shape.rows << " rows");
    const Floats alone = linear_in_chunks(Cpu(GetParam(), 1), shape, epilogue, {1});
    EXPECT_TRUE(identical(linear_in_chunks(Cpu(GetParam(), 1), shape, epilogue, {1000}), alone));
    EXPECT_TRUE(identical(linear_in_chunks(Cpu(GetParam(), 3), shape, epilogue, {1000}), alone));
    EXPECT_TRUE(identical(linear_in_chunks(Cpu(GetParam(), 2), shape, epilogue, {2, 3, 4, 5, 6, 7, 13, 29, 1}), alone));
  }
}

struct Heads {
  int heads;
  int kv_heads;
  int head_dim;
  int window;
  int bits = 16;
};

// Two sequences that go through RopeAndCache and Attention, over shuffled pages of NaN.
class TwoSequences {
 public:
  static constexpr int kLength = 2 * kSpanTokens + 21;
  static constexpr int kPages = ceil_div(kLength, kPageTokens);  // of each

  TwoSequences(const char* isa, int threads, const Heads& shape)
      : cpu_(isa, threads),
        shape_(shape),
        in_width_((shape.heads + 2 * shape.kv_heads) * shape.head_dim),
        out_width_(shape.heads * shape.head_dim),
        inputs_(normal(2 * kLength * in_width_, 6)),
        outputs_(2 * kLength * out_width_) {
    const int stored_dim = cpu_->footprint().stored_dim(shape.head_dim, shape.bits);
    cache_ = {cpu_.poisoned(DType::f16, 2 * kPages, kv_page_elements(shape.kv_heads, stored_dim, shape.bits)),
              shape.kv_heads, shape.head_dim, stored_dim, shape.bits};
    std::vector<int32_t> pages(2 * kPages);
    std::iota(pages.begin(), pages.end(), 0);
    std::shuffle(pages.begin(), pages.end(), std::mt19937(threads));
    pages_ = cpu_.table(pages, pages.size());
    frequencies_ = cpu_.table(normal(shape.head_dim / 2, 7), 1);
    slots_ = cpu_.table(std::vector<SlotState>(2), 2);
    ids_ = cpu_.table(std::vector<int32_t>(kLength), kLength);
    positions_ = cpu_.poisoned(DType::i32, kLength, 1);
    cache_rows_ = cpu_.poisoned(DType::i32, kLength, 1);
    sequences_ = cpu_.table(std::vector<BatchSequence>(3), 3);
    qkv_ = cpu_.poisoned(DType::f32, kLength, in_width_);
    queries_ = cpu_.poisoned(DType::f32, kLength, shape.heads * stored_dim);
    out_ = cpu_.poisoned(DType::f32, kLength, out_width_);
  }

  bool finished() const { return lengths_[0] == kLength && lengths_[1] == kLength; }
  const Floats& outputs() const { return outputs_; }

  // Advances each sequence by at most that many tokens.
  void step(int first_count, int second_count, bool padded = false) {
    std::vector<BatchSequence> list;
    if (padded) list.push_back({kPadding, 0, 1, 0, 0});
    for (int slot : {0, 1}) {
      const int count = std::min(slot == 0 ? first_count : second_count, kLength - lengths_[slot]);
      if (count > 0)
        list.insert(count == 1 ? list.begin() : list.end(), {slot, 0, count, lengths_[slot], slot * kPages});
      lengths_[slot] += count;
    }
    if (list.empty()) return;
    int tokens = 0, decoding = 0, longest = 0;
    for (BatchSequence& sequence : list) {
      sequence.first_token = std::exchange(tokens, tokens + sequence.token_count);
      decoding += sequence.token_count == 1;
      longest = std::max(longest, sequence.token_count);
      if (sequence.slot == kPadding) continue;
      std::copy_n(&inputs_[row_of(sequence) * in_width_], sequence.token_count * in_width_,
                  qkv_.row<float>(sequence.first_token));
    }
    std::copy(list.begin(), list.end(), sequences_.as<BatchSequence>());
    run({sequences_.first_rows(list.size()), pages_, ids_.first_rows(tokens), positions_.first_rows(tokens),
         cache_rows_.first_rows(tokens), decoding, longest});
    for (const BatchSequence& sequence : list) {
      if (sequence.slot == kPadding) continue;
      std::copy_n(out_.row<float>(sequence.first_token), sequence.token_count * out_width_,
                  &outputs_[row_of(sequence) * out_width_]);
    }
  }

 private:
  static int64_t row_of(const BatchSequence& sequence) { return sequence.slot * kLength + sequence.start; }

  void run(const Batch& batch) {
    const int64_t tokens = batch.token_ids.rows;
    const Tensor queries = queries_.first_rows(tokens);
    cpu_.run(BeginStep{batch, slots_});
    const RopeAndCache rope{qkv_.first_rows(tokens), shape_.heads, {}, {}, 0, frequencies_, 1, batch, cache_, queries};
    cpu_.run(Attention{rope, 0.3f, shape_.window, {}, out_.first_rows(tokens)});
  }

  Cpu cpu_;
  Heads shape_;
  int64_t in_width_, out_width_;
  Floats inputs_, outputs_;  // [2, kLength, width]
  int lengths_[2] = {};
  KvCache cache_;
  Tensor pages_, frequencies_, slots_, ids_, positions_, cache_rows_, sequences_, qkv_, queries_, out_;
};

TEST_P(Invariance, AttentionIgnoresChunksNeighboursPagesAndThreads) {
  for (const Heads& shape : {Heads{6, 2, 24, 0}, Heads{1, 1, 80, 300}, Heads{kBlockQueries + 1, 1, 8, 70},
                             Heads{4, 2, 24, 0, 8}, Heads{2, 1, 64, 300, 4}}) {
    SCOPED_TRACE(testing::Message() << shape.heads << " heads, " << shape.bits << " bits");
    TwoSequences whole(GetParam(), 1, shape);
    whole.step(TwoSequences::kLength, 0);
    whole.step(0, TwoSequences::kLength);

    TwoSequences decoded(GetParam(), 3, shape);  // so few queries share out their spans
    while (!decoded.finished()) decoded.step(1, 1);
    EXPECT_TRUE(identical(decoded.outputs(), whole.outputs()));

    TwoSequences mixed(GetParam(), 2, shape);
    std::mt19937 random(8);
    const int counts[] = {0, 1, 1, 1, 2, 7, 63, 64, 65};
    const auto count = [&] { return counts[random() % std::size(counts)]; };
    while (!mixed.finished()) mixed.step(count(), count(), random() % 2);
    EXPECT_TRUE(identical(mixed.outputs(), whole.outputs()));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Invariance, testing::ValuesIn(kInstructionSets),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace turbo::cpu
