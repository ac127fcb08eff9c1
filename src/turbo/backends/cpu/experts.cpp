// MixExperts. Each expert multiplies its own tokens with Linear's kernel, in which a token's result depends on no
// other, and a token adds its experts from the best down. So the batch changes no bit.
#include "turbo/ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "turbo/backends/cpu/linear.h"

namespace turbo::cpu {
namespace {

void route(const MixExperts& op, const float* scores, ExpertChoice* choices) {
  const int experts = static_cast<int>(op.scores.columns);
  if (!std::all_of(scores, scores + experts, [](float score) { return std::isfinite(score); })) {
    for (int place = 0; place < op.chosen; ++place) choices[place] = {place, NAN};
    return;
  }
  int32_t ranked[kMaxExperts];
  std::iota(ranked, ranked + experts, 0);
  std::partial_sort(ranked, ranked + op.chosen, ranked + experts,
                    [scores](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
  const auto mass = [&](int place) { return std::exp(scores[ranked[place]] - scores[ranked[0]]); };
  float total = 0;
  for (int place = 0; place < (op.normalize ? op.chosen : experts); ++place) total += mass(place);
  for (int place = 0; place < op.chosen; ++place) choices[place] = {ranked[place], mass(place) / total};
}

// Some of the op's tokens, with their tables in the scratch buffer.
class Run {
 public:
  Run(const Resources& cpu, const MixExperts& op, int64_t first, int64_t tokens)
      : cpu_(cpu), op_(op), first_(first), tokens_(tokens), hidden_(op.x.columns), width_(op.down->shape.columns) {
    const ExpertScratch layout(tokens * op.chosen, hidden_, width_, sizeof(float));
    char* const scratch = cpu.scratch.as<char>();
    choices_ = reinterpret_cast<ExpertChoice*>(scratch + layout.choices);
    slot_tokens_ = reinterpret_cast<int32_t*>(scratch + layout.slot_tokens);
    tiles_ = reinterpret_cast<ExpertTile*>(scratch + layout.tiles);
    units_ = reinterpret_cast<float*>(scratch + layout.units);
    terms_ = reinterpret_cast<float*>(scratch + layout.terms);
    staged_ = cpu.scratch.as<uint8_t>() + layout.bytes;
  }

  void compute() {
    cpu_.pool.run(tokens_, [&](int64_t token) {
      route(op_, op_.scores.row<float>(first_ + token), choices_ + token * op_.chosen);
    });
    sort_choices();
    multiply(*op_.gate_up, Epilogue::swiglu, units_, width_,
             [&](int64_t slot) { return op_.x.row<float>(first_ + slot_tokens_[slot]); });
    multiply(*op_.down, Epilogue::store, terms_, hidden_, [&](int64_t slot) { return units_ + slot * width_; });
    cpu_.pool.run(tokens_, [&](int64_t token) { combine(token); });
  }

 private:
  void sort_choices() {
    const int64_t slots = tokens_ * op_.chosen;
    int32_t next_slot[kMaxExperts] = {};  // at first, each expert's count
    for (int64_t i = 0; i < slots; ++i) ++next_slot[choices_[i].slot];
    for (int32_t expert = 0, slot = 0; expert < op_.scores.columns; ++expert) {
      const int32_t end = slot + std::exchange(next_slot[expert], slot);
      for (; slot < end; slot += tiles_[tile_count_++].slots) {
        tiles_[tile_count_] = {expert, slot, std::min(kBlockTokens, end - slot)};
      }
    }
    for (int64_t i = 0; i < slots; ++i) {
      choices_[i].slot = next_slot[choices_[i].slot]++;
      slot_tokens_[choices_[i].slot] = static_cast<int32_t>(i / op_.chosen);
    }
  }

  // From each input(slot) to out [slots, outputs], by the slot's own expert. fp32 needs no hidden_scale.
  template <class Input>
  void multiply(const Matrix& matrix, Epilogue epilogue, float* out, int64_t outputs, const Input& input) const {
    static_assert(expert_stride(1) % kMatrixRows == 0);
    const int64_t slots = tokens_ * op_.chosen;
    const StagedProduct product(cpu_.kernels, matrix, slots, staged_);
    for_each_token(cpu_.pool, slots, [&](int64_t slot) { product.stage(slot, input(slot)); });
    const int64_t rows_per_output = epilogue == Epilogue::swiglu ? 2 : 1, rows = outputs * rows_per_output;
    const int64_t row_blocks = ceil_div(rows, kBlockRows);
    cpu_.pool.run(tile_count_ * row_blocks, [&](int64_t task) {
      const ExpertTile& tile = tiles_[task / row_blocks];
      const int64_t row = task % row_blocks * kBlockRows;
      product.multiply(tile.first_slot, tile.expert * expert_stride(rows) + row,
                       {tile.slots, static_cast<int>(std::min<int64_t>(kBlockRows, rows - row)),
                        out + tile.first_slot * outputs + row / rows_per_output, outputs, epilogue});
    });
  }

  void combine(int64_t token) const {
    const ExpertChoice* choices = choices_ + token * op_.chosen;
    float* const y = terms_ + choices[0].slot * hidden_;  // the sum builds up in the first term
    const auto add = [&](float weight, const float* term) {
      for (int64_t i = 0; i < hidden_; ++i) y[i] += weight * term[i];
    };
    for (int64_t i = 0; i < hidden_; ++i) y[i] *= choices[0].weight;
    for (int place = 1; place < op_.chosen; ++place) add(choices[place].weight, terms_ + choices[place].slot * hidden_);
    if (op_.shared) {
      add(1 / (1 + std::exp(-*op_.shared_score.row<float>(first_ + token))), op_.shared.row<float>(first_ + token));
    }
    float* const out = op_.out.row<float>(first_ + token);
    const bool onto = op_.epilogue == Epilogue::add;
    for (int64_t i = 0; i < hidden_; ++i) out[i] = (onto ? out[i] : 0) + op_.output_scale * y[i];
  }

  const Resources& cpu_;
  const MixExperts& op_;
  int64_t first_, tokens_, hidden_, width_;
  ExpertChoice* choices_;
  int32_t* slot_tokens_;
  ExpertTile* tiles_;
  int64_t tile_count_ = 0;
  float *units_, *terms_;
  uint8_t* staged_;
};

}  // namespace

void launch(const Resources& cpu, const MixExperts& op) {
  for (int64_t first = 0; first < op.x.rows; first += kCpuExpertTokens) {
    Run(cpu, op, first, std::min(kCpuExpertTokens, op.x.rows - first)).compute();
  }
}

}  // namespace turbo::cpu
