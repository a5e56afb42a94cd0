//! Turns the configuration in a row of version 1 into the one of today that does the same.

use crate::ops::Signature;

/// Version 1 had two `wgmma` kernels under the name `tile`. One was marked `fed=1` and counted its warpgroups as
/// `groups`. The other counted `warps`, and took `mma.sync` unless it was on Hopper with aligned rows of x. Both of
/// them are now the warp-specialized kernel. A pair that this does not know stays as it is, for the planner to judge.
pub(super) fn from_version_1(kernel: &str, pairs: &[&str], target: &str, call: &Signature) -> Vec<String> {
    let is_tile = kernel == "tile";
    let names = |name: &str| is_tile && pairs.iter().any(|pair| pair.split_once('=').is_some_and(|it| it.0 == name));
    let rename = |pair: &&str| match pair.split_once('=').filter(|_| is_tile) {
        Some(("fed", value)) => format!("specialized={value}"),
        Some(("share", value)) => format!("blocks_per_sm={value}"),
        Some(("groups", value)) => {
            value.parse::<u16>().map_or(pair.to_string(), |it| format!("warps={}", 4 * u32::from(it)))
        }
        _ => pair.to_string(),
    };
    let mut migrated: Vec<_> = pairs.iter().map(rename).collect();
    if names("fed") {
        // That kernel rounded the weights of a format with groups wherever the contract allows it.
        let may_round = call.format.group_size().is_some() && call.dtype.size() == 2 && call.traits.x_group.is_none();
        migrated.extend((may_round && !call.traits.borrowed).then(|| "rounds=1".into()));
    } else if names("warps") && !names("specialized") {
        let had_wgmma = target == "sm_90a" && (call.sizes[2] * call.dtype.size()).is_multiple_of(16);
        migrated.push(format!("specialized={}", u32::from(had_wgmma)));
    }
    migrated.extend(migrated.iter().any(|it| it == "specialized=1").then(|| "teams=1".into()));
    migrated
}
