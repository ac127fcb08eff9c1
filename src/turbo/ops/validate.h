// What Backend checks before a kernel sees an argument. A failure names the op, what it expected and what it found.
#pragma once

#include <string>
#include <vector>

#include "turbo/ops/footprint.h"
#include "turbo/ops/ops.h"

namespace turbo {

const char* name_of(const Op& op);

// Every tensor that the op reads or writes.
std::vector<Use> uses_of(const Op& op);

// Shapes, types, alignment and limits. It runs before every op, so it allocates nothing unless it fails.
void validate(const Op& op, const Footprint& footprint, const OpLimits& limits);

// These throw ModelError.
void validate_shape(const std::string& name, const MatrixShape& shape);
void validate_rows(const MatrixShape& whole, const HostMatrix& part, int64_t first_row, int64_t row_step);

}  // namespace turbo
