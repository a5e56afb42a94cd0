//! Times the replays of a captured graph with events.

use super::api::{Api, CAPTURE_THREAD_LOCAL, Handle, call};
use crate::error::Result;

/// A handle that is destroyed on every path out.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> i32);

impl Drop for Owned {
    fn drop(&mut self) {
        if self.0 != 0 {
            // SAFETY: each handle is paired with its own destructor.
            unsafe { (self.1)(self.0) };
        }
    }
}

pub(super) fn time_graph(
    api: &Api,
    stream: Handle,
    replays: usize,
    queue: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<f64>> {
    let (mut graph, mut executable) = (Owned(0, api.cuGraphDestroy), Owned(0, api.cuGraphExecDestroy));
    let mut events: Vec<_> = (0..=replays).map(|_| Owned(0, api.cuEventDestroy_v2)).collect();
    // SAFETY: every handle is used between the call that makes it and its drop.
    unsafe {
        call!(api, cuStreamBeginCapture_v2(stream, CAPTURE_THREAD_LOCAL))?;
        queue().and(call!(api, cuStreamEndCapture(stream, &mut graph.0)))?;
        call!(api, cuGraphInstantiateWithFlags(&mut executable.0, graph.0, 0))?;
        events.iter_mut().try_for_each(|event| call!(api, cuEventCreate(&mut event.0, 0)))?;
        // The replay before the first event warms up, and keeps the queue ahead of the device.
        for event in &events {
            call!(api, cuGraphLaunch(executable.0, stream))?;
            call!(api, cuEventRecord(event.0, stream))?;
        }
        call!(api, cuStreamSynchronize(stream))?;
        let seconds = |pair: &[Owned]| {
            let mut milliseconds = 0.0;
            call!(api, cuEventElapsedTime(&mut milliseconds, pair[0].0, pair[1].0))
                .map(|()| f64::from(milliseconds) * 1e-3)
        };
        events.windows(2).map(seconds).collect()
    }
}
