// Not built.
#pragma once
#define SLUICE_ATTENTION_KERNELS(X)
