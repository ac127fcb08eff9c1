#include "turbo/check/graph.h"

#include "turbo/check/compare.h"
#include "turbo/check/matrix.h"
#include "turbo/check/sample.h"
#include "turbo/check/step.h"
#include "turbo/core/graph.h"

namespace turbo::check {
namespace {

constexpr int kRows = 3, kHeads = 2, kHeadDim = 64, kWidth = kHeads * kHeadDim, kVocabulary = 300;

// A decode step of a one-layer model, with every op in it.
class Decoder {
 public:
  explicit Decoder(Backend& backend) : rig_(backend) {
    Random random("decoder");
    head_ = RandomMatrix({{kVocabulary, kWidth, {DType::f16}}}, random).load(backend);
    qkv_ = RandomMatrix({{2 * kWidth, kWidth, {DType::f16, 4, 64, true}}}, random).load(backend);
    batch_ = make_batch(rig_, std::vector<BatchSequence>(kRows, {0, 0, 1, 0, 0}), {3, 0, 1, 4, 5, 2}, {0, 0, 0});
    const Tensor slots = rig_.records<SlotState>("slots", {{61, 5}, {0, 6}, {63, 7}});
    const Tensor residual = rig_.blank("residual", DType::f32, kRows, kWidth);
    const auto activations = [&](int columns) { return rig_.blank("activations", rig_.act(), kRows, columns); };
    const Tensor normed = activations(kWidth), gathered = activations(kWidth), qkv = activations(2 * kWidth);
    const Tensor queries = activations(kWidth), attended = activations(kWidth);
    const Tensor columns = rig_.records("columns", random.permutation(kWidth)).view(DType::i32, 1, kWidth);
    const Tensor frequencies = rig_.floats("frequencies", DType::f32, 1, random.values(kHeadDim / 2));
    const std::vector<float> history = random.values(6 * kv_page_elements(1, kHeadDim));
    const KvCache cache{rig_.floats("cache", DType::f16, 6, history), 1, kHeadDim, kHeadDim};
    sample_ = {rig_.blank("logits", DType::f32, kRows, kVocabulary),
               kVocabulary,
               rig_.blank("rows", DType::i32, kRows, kRecordColumns<SampleRow>),
               rig_.records<TokenBias>("biases", {{17, 3, 0}}),
               rig_.records("masks", std::vector<uint32_t>(mask_words(kVocabulary), 0x11111111))
                   .view(DType::i32, 1, mask_words(kVocabulary)),
               batch_.sequences,
               slots,
               rig_.floats("counts", DType::f16, kRows, std::vector<float>(kRows * kVocabulary))
                   .view(DType::u16, kRows, kVocabulary),
               rig_.blank("chosen", DType::i32, kRows, kRecordColumns<TokenLogprob>),
               rig_.blank("best", DType::i32, kRows, kMaxLogprobs * kRecordColumns<TokenLogprob>),
               batch_.token_ids};
    ops_ = {BeginStep{batch_, slots},
            Embed{&head_, batch_.token_ids, residual},
            RmsNorm{residual, {}, rig_.floats("weight", DType::f32, 1, random.values(kWidth)), 1e-6f, normed},
            GatherColumns{normed, columns, gathered},
            Linear{gathered, &qkv_, Epilogue::store, qkv},
            Attention{{qkv, kHeads, {}, {}, 0, frequencies, 1, batch_, cache, queries}, 0.125f, 0, {}, attended},
            Linear{attended, &head_, Epilogue::store, sample_.logits},
            sample_,
            Accept{sample_.rows, sample_.chosen, batch_.sequences, batch_.token_ids, slots, sample_.counts}};
  }

  void enqueue() {
    for (const Op& op : ops_) rig_.backend().run(op, rig_.backend().stream());
  }

  // From step to step, the slots change rows, one sits out, and the sampling settings change.
  void write_tables(int step) {
    std::vector<BatchSequence> sequences;
    std::vector<SampleRow> rows(kRows, kGreedyRow);
    std::vector<int32_t> ids;
    for (int32_t row = 0; row < kRows; ++row) {
      const bool padding = row == step % 4;
      const int32_t slot = (row + step) % kRows;
      sequences.push_back({padding ? kPadding : slot, row, 1, kFromSlot, 2 * slot});
      ids.push_back(padding ? 0 : kFromSlot);
      rows[row].sequence = padding ? kPadding : row;
      rows[row].temperature = step % 3;
      rows[row].top_k = step % 2 * 5;
      rows[row].top_p = row == 1 ? 0.8f : 1;
      rows[row].presence_penalty = slot == 0;
      rows[row].bias_count = step > 3;
      rows[row].mask = row == step % 5 ? 0 : kNoMask;
    }
    rig_.write(batch_.sequences, sequences);
    rig_.write(batch_.token_ids, ids);
    rig_.write(sample_.rows, rows);
  }

  // The bits of each row's token and logprob, and then the slots.
  std::vector<int32_t> results() {
    rig_.finish();
    std::vector<int32_t> bits = rig_.read<int32_t>(sample_.chosen);
    for (const int32_t field : rig_.read<int32_t>(sample_.slots)) bits.push_back(field);
    return bits;
  }

 private:
  Rig rig_;
  Matrix head_, qkv_;
  Batch batch_;
  Sample sample_;
  std::vector<Op> ops_;
};

}  // namespace

OpLimits replay_limits() { return {kRows, kRows, 128, kHeads, kHeadDim, kVocabulary, kWidth, 2 * kWidth * kWidth}; }

double compare_replay(Backend& backend) {
  Decoder direct(backend), replayed(backend);
  const Graph graph(backend.allocator(), backend.stream(), [&] { replayed.enqueue(); });
  std::vector<int32_t> results;
  for (int step = 0; step < 8; ++step) {
    direct.write_tables(step);
    direct.enqueue();
    replayed.write_tables(step);
    graph.launch(backend.stream());
    results = replayed.results();
    compare_exactly(concat("step ", step, ": the graph's results"), results, direct.results());
    for (int row = 0; row < kRows && step > 0; ++row) {
      require<Mismatch>(results[2 * row] >= 0, "step ", step, ": row ", row, " got no token");
    }
  }
  // Slot 0 sat out in steps 0 and 5, slot 1 in steps 2 and 4, and slot 2 in steps 1 and 6.
  const auto length = [&](int slot) {
    return results[kRows * kRecordColumns<TokenLogprob> + slot * kRecordColumns<SlotState>];
  };
  compare_exactly<int32_t>("the slots' lengths", {length(0), length(1), length(2)}, {61 + 6, 0 + 6, 63 + 6});
  return 0;
}

}  // namespace turbo::check
