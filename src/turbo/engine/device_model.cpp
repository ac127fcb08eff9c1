#include "turbo/engine/device_model.h"

#include "turbo/core/transfer.h"
#include "turbo/models/weight_loader.h"

namespace turbo {
namespace {

// Guard bytes are not planned. Without room for them, the last buffers would fall out of their pool.
constexpr int64_t kRoomForGuards = 4 * kMiB;

Decoder load_decoder(Backend& backend, const ModelSpec& spec, const Plan& plan, WeightSource& source) {
  Allocator& allocator = backend.allocator();
  const int64_t guards = allocator.checking() ? kRoomForGuards : 0;
  allocator.reserve(plan.weights_bytes + plan.workspace_bytes + guards);
  allocator.reserve(plan.staging_bytes + guards, Memory::pinned);
  backend.prepare(plan.limits);
  WeightLoader loader(backend, source);
  return {spec, Shard{}, backend.footprint(), loader};
}

Workspace allocate_workspace(Backend& backend, const Plan& plan, const Needs& needs) {
  return {plan, needs, backend.footprint().activation,
          [&](const std::string& name, DType dtype, int64_t rows, int64_t columns, Memory memory) {
            return backend.allocator().allocate(name, dtype, rows, columns, backend.stream(), memory);
          }};
}

}  // namespace

DeviceModel::DeviceModel(Backend& backend, const ModelSpec& spec, const Plan& plan, WeightSource& source)
    : backend_(backend),
      plan_(plan),
      token_limit_(spec.token_limit),
      decoder_(load_decoder(backend, spec, plan, source)),
      workspace_(allocate_workspace(backend, plan, decoder_.needs())),
      cache_(backend.allocator().allocate("cache", DType::f16, plan.pages, decoder_.needs().page_elements,
                                          backend.stream())),
      pass_{[&backend](const Op& op) { backend.run(op, backend.stream()); }, {}, *cache_, workspace_.activations()} {
  Allocator& allocator = backend.allocator();
  fill(allocator, *workspace_.slots, 0, backend.stream());
  // A CPU's pool costs nothing until it is touched.
  if (allocator.checking() && backend.kind() == BackendKind::cuda) fill(allocator, *cache_, kPoison, backend.stream());
}

void DeviceModel::tune() {
  std::vector<Linear> products;
  const auto collect = [&products](const Op& op) {
    if (const auto* linear = std::get_if<Linear>(&op)) products.push_back(*linear);
  };
  const StepShape largest{1, plan_.step_tokens, 0, 0, plan_.step_tokens};
  const Pass pass{collect, batch_of({*workspace_.tables, largest}, largest), *cache_, workspace_.activations()};
  decoder_.head(pass, decoder_.forward(pass), {}, *workspace_.logits);
  backend_.tune(products);
}

void DeviceModel::capture(int size) {
  graphs_.try_emplace(size, backend_.allocator(), backend_.stream(), [&] { enqueue(StepShape::decode(size)); });
}

StepShape DeviceModel::padded(const StepShape& shape) const {
  const auto graph = graphs_.lower_bound(shape.sequences);
  return shape.decoding == shape.sequences && graph != graphs_.end() ? StepShape::decode(graph->first) : shape;
}

void DeviceModel::run(const StepShape& shape) {
  const auto graph = graphs_.find(shape.sequences);
  if (graph != graphs_.end() && shape == StepShape::decode(shape.sequences)) {
    graph->second.launch(backend_.stream());
  } else {
    enqueue(shape);
  }
}

void DeviceModel::read_logits(int first_token, const Tensor& target) {
  for (int64_t done = 0; done < target.rows; done += workspace_.logits->rows) {
    const Tensor logits = workspace_.logits->first_rows(std::min(workspace_.logits->rows, target.rows - done));
    decoder_.head(pass_, workspace_.residual->slice_rows(first_token + done, logits.rows), {}, logits);
    copy(backend_.allocator(), target.slice_rows(done, logits.rows), logits, backend_.stream());
  }
}

void DeviceModel::poison_page(int page) {
  fill(backend_.allocator(), cache_->slice_rows(page, 1), kPoison, backend_.stream());
}

Batch DeviceModel::batch_of(const StepTables& tables, const StepShape& shape) const {
  return {tables.sequences,
          tables.pages,
          tables.token_ids,
          workspace_.positions->first_rows(shape.tokens),
          workspace_.cache_rows->first_rows(shape.tokens),
          shape.decoding,
          shape.longest};
}

void DeviceModel::enqueue(const StepShape& shape) {
  const StepTables tables(*workspace_.tables, shape);
  pass_.batch = batch_of(tables, shape);
  pass_.run(BeginStep{pass_.batch, *workspace_.slots});
  const Tensor states = decoder_.forward(pass_);
  if (shape.samples == 0) return;
  const Tensor logits = workspace_.logits->first_rows(shape.samples);
  decoder_.head(pass_, states, tables.sampled_tokens, logits);
  pass_.run(Sample{logits, token_limit_, tables.sample_rows, tables.biases, tables.sequences, *workspace_.slots,
                   *workspace_.counts, workspace_.chosen->first_rows(shape.samples),
                   workspace_.best->first_rows(shape.samples)});
}

}  // namespace turbo
