// From the layouts of 4-bit checkpoints to HostMatrix's. A word is an int32 that holds eight nibbles, lowest first.
// Views may be strided, so threads can each take some rows of the target.
#pragma once

#include "turbo/core/tensor.h"

namespace turbo {

// target[r][c] = source[c][r], for elements of 2 or 4 bytes. On words, this is all that GPTQ's weights need.
void transpose(const Tensor& source, const Tensor& target);

// source: [columns, rows / 8] words, each with rows 0 2 4 6 1 3 5 7 of a column. target: [rows, columns / 8] words.
void unpack_awq(const Tensor& source, const Tensor& target);

// Nibble c of each target row is nibble order[c] of the source row. Both: [rows, columns / 8] words.
// order: [1, columns] i32.
void gather_nibbles(const Tensor& source, const Tensor& order, const Tensor& target);

}  // namespace turbo
