#include "turbo/ops/communicator.h"

#include "turbo/core/error.h"

namespace turbo {
namespace {

void validate(const Collective& collective, int rank, int ranks) {
  const char* name = name_of(collective.kind);
  const Tensor &values = collective.values, &all = collective.gathered;
  require(static_cast<bool>(values), name, ": the tensor is absent");
  require(values.contiguous(), name, ": expected a contiguous tensor, found ", values, " with stride ", values.stride);
  if (collective.kind == Collective::Kind::all_reduce) {
    require(values.dtype == DType::f16 || values.dtype == DType::f32, name, ": expected float16 or float32, found ",
            values);
  }
  if (collective.kind != Collective::Kind::gather) return;
  if (rank != 0) return require(!all, name, ": only rank 0 receives, but rank ", rank, " gave ", all);

  require(all && all.contiguous() && all.dtype == values.dtype && all.rows == ranks * values.rows &&
              all.columns == values.columns,
          name, ": expected a contiguous [", ranks * values.rows, ", ", values.columns, "] ", values.dtype,
          " on rank 0, found ", all);
  const char *part = values.as<char>(), *whole = all.as<char>();
  require(part == whole || part + values.bytes() <= whole || whole + all.bytes() <= part, name,
          ": rank 0's part overlaps the place of another's");
}

}  // namespace

const char* name_of(Collective::Kind kind) {
  return kind == Collective::Kind::all_reduce ? "all_reduce"
         : kind == Collective::Kind::gather   ? "gather"
                                              : "broadcast";
}

int Communicator::size() const { return group_.size(); }

void Communicator::all_reduce(const Tensor& values, Stream& stream) {
  run({Collective::Kind::all_reduce, values, {}}, Access::write, stream);
}

void Communicator::gather(const Tensor& part, const Tensor& all, Stream& stream) {
  run({Collective::Kind::gather, part, all}, Access::read, stream);
}

void Communicator::broadcast(const Tensor& values, Stream& stream) {
  run({Collective::Kind::broadcast, values, {}}, rank_ == 0 ? Access::read : Access::write, stream);
}

void Communicator::run(const Collective& collective, Access access, Stream& stream) {
  group_.check();
  try {
    validate(collective, rank_, size());
    if (collective.values.size() == 0) return;
    if (allocator_.checking()) {
      allocator_.use(name_of(collective.kind),
                     {{"values", collective.values, access}, {"all", collective.gathered, Access::write}}, stream);
    }
    group_.launch(rank_, collective, stream);
  } catch (const std::exception& error) {
    group_.check();  // a rank that was released reports the cause, not the symptom
    group_.abort(concat("rank ", rank_, ": ", error.what()));
    throw;
  }
}

}  // namespace turbo
