// One instruction set's entries in the table of kernels.
#pragma once

#include "turbo/backends/cpu/kernels.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

void use_all(Kernels& kernels);
void use_floats(Kernels& kernels);
void use_integers(Kernels& kernels);
void use_bf16(Kernels& kernels);

void finish(const LinearBlock& block, const float* sums);
void normalize(const float* x, const float* weight, int64_t count, float epsilon, float* out);
void turn(const float* cos, const float* sin, int64_t pairs, float* head);
void cache_f16(const float* key, const float* value, int head_dim, int offset, uint16_t* tiles);
void attend(const AttentionBlock& block, int span, SoftmaxState* states, float* sums);
float largest(const float* x, int64_t count);
double sum_exp(const float* x, int64_t count, float largest);
void weigh(float* x, int64_t count, float largest, float temperature);
void delta_net(const DeltaNetHead& head, const DeltaNetToken& token);
void delta_net_replay(const DeltaNetHead& head, const DeltaNetUpdate& update);
void sigmoid_gate(const float* gate, float* x, int64_t count);

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
