// AMD GPUs have none of the primitives of nvidia_tiles.h. The finisher names these.
#pragma once

namespace sg {

SG_DEVICE void sync_some(u32 name, u32 threads);
SG_DEVICE void cluster_publish();
SG_DEVICE Vector load_from_peer(u32 rank, u32 address);

}  // namespace sg
