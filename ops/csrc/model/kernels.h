// The kernels that a layer is made of. A whole team calls each, and leaves it unsynchronised.
#pragma once

#include "matrix.h"
#include "pages.h"
#include "team.h"

void run_linear(const LinearCall& call, const Team& team);

// `team.wait()`, during which a thread that is early fetches its first weights of `matrix`.
void wait_before_linear(const Matrix& matrix, const Team& team);

// Finds out whether a batch points outside its tensors. `run_attention` needs `kNone`.
Fault check_attention(const AttentionCall& call);

void run_attention(const AttentionCall& call, const Team& team);

void run_experts(const ExpertsCall& call, const Team& team);
