// One instruction set's entries in the table of kernels.
#pragma once

#include "turbo/backends/cpu/kernels.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

void linear(const LinearBlock& block);
void attend(const AttentionBlock& block, int span, SoftmaxState* states, float* sums);
float largest(const float* x, int64_t count);
double sum_exp(const float* x, int64_t count, float largest);
void weigh(float* x, int64_t count, float largest, float temperature);
void delta_net(const DeltaNetHead& head, const DeltaNetToken& token);
void delta_net_replay(const DeltaNetHead& head, const DeltaNetUpdate& update);
void sigmoid_gate(const float* gate, float* x, int64_t count);

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
