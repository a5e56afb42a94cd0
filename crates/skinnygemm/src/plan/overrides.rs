//! The `kernel` option, and the same text in a tuning table.

use super::kernel::{Config, Kernel};
use crate::error::{Result, ensure, error, list, quote};
use crate::ops::Operation;
use crate::target::Target;

/// A parsed `kernel` option.
pub(super) struct Override<'a> {
    pub name: &'a str,
    parameters: Vec<(&'a str, u32)>,
}

impl<'a> Override<'a> {
    pub(super) fn parse<P: Operation>(text: &'a str, kernels: &[&dyn Kernel<P>], target: &Target) -> Result<Self> {
        let (name, parameters) = text.split_once(':').unwrap_or((text, ""));
        let names = || kernels.iter().map(|kernel| kernel.name());
        let name = name.trim();
        ensure!(
            names().any(|known| known == name),
            InvalidArgument,
            "unknown kernel {}; {target} has {}",
            quote(name),
            list(names())
        );
        let parse = |pair: &'a str| {
            let parsed = pair.split_once('=').and_then(|(key, value)| Some((key.trim(), value.trim().parse().ok()?)));
            parsed.ok_or_else(|| error!(InvalidArgument, "the kernel parameter {} is not NAME=NUMBER", quote(pair)))
        };
        let parameters =
            parameters.split(',').filter(|pair| !pair.trim().is_empty()).map(parse).collect::<Result<_>>()?;
        Ok(Self { name, parameters })
    }

    pub(super) fn is_met_by(&self, config: &Config) -> bool {
        self.parameters.iter().all(|wanted| config.0.iter().any(|has| has == wanted))
    }
}
