// The primitives that only the fed tile kernel needs. nvidia_feeding.h documents them.
#pragma once

#include "arch/hopper.h"

#ifdef SG_HOST_MODEL
#include "arch/host_feeding.h"
#else
#include "arch/nvidia_feeding.h"
#endif
