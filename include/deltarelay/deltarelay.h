#pragma once

#include "deltarelay/attention.h"
#include "deltarelay/communicator.h"
#include "deltarelay/context.h"
#include "deltarelay/convolution.h"
#include "deltarelay/delta_rule.h"
#include "deltarelay/error.h"
#include "deltarelay/limits.h"
#include "deltarelay/logprobs.h"
#include "deltarelay/norm.h"
#include "deltarelay/serving.h"
#include "deltarelay/system.h"
#include "deltarelay/tensor.h"
