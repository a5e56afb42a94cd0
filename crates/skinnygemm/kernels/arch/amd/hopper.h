// AMD GPUs have none of the primitives of nvidia_tiles.h. The finisher names these.
#pragma once

namespace sg {

SG_DEVICE void named_barrier_sync(u32 name, u32 threads);
SG_DEVICE void cluster_arrive_release();
SG_DEVICE Vector ld_shared_cluster(u32 rank, u32 address);

}  // namespace sg
