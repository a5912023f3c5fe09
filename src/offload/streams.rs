//! [`Transfers`] on CUDA or HIP streams.

use std::sync::Arc;

use super::transfers::{BUFFERS, Direction, MARKS, Piece, Transfers, Waiter};
use crate::gpu::{
    DriverResource, Gpu,
    driver::{Handle, ResourceKind},
};
use crate::{address::Address, error::Result};

pub struct StreamTransfers {
    /// The stream of the current step or accumulation. A step orders it after all earlier copies.
    pub caller_stream: Handle,
    buffers: [Option<DriverResource>; BUFFERS],
    /// Created with the first buffer, since most steppers do not offload.
    queues: Option<Queues>,
    gpu: Arc<Gpu>,
}

struct Queues {
    download: DriverResource,
    upload: DriverResource,
    events: Vec<DriverResource>,
}

impl StreamTransfers {
    pub fn new(gpu: Arc<Gpu>, caller_stream: Handle) -> Self {
        Self { caller_stream, buffers: Default::default(), queues: None, gpu }
    }

    fn queues(&self) -> &Queues {
        self.queues.as_ref().expect("`pin` is called before any copy")
    }
}

// SAFETY: each method forwards to the driver call with the documented effect.
unsafe impl Transfers for StreamTransfers {
    fn pin(&mut self, buffer: usize, bytes: usize) -> Result<Address> {
        let driver = self.gpu.enter()?;
        let create = |kind| driver.create_resource(kind);
        if self.queues.is_none() {
            self.queues = Some(Queues {
                download: create(ResourceKind::Stream)?,
                upload: create(ResourceKind::Stream)?,
                events: (0..MARKS).map(|_| create(ResourceKind::Event)).collect::<Result<_>>()?,
            });
        }
        self.buffers[buffer] = None;
        let pinned = create(ResourceKind::Pinned(bytes))?;
        Ok(**self.buffers[buffer].insert(pinned))
    }

    fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the caller's stream is live for the duration of its step or accumulation.
        unsafe { self.gpu.enter()?.synchronize_stream(self.caller_stream) }
    }

    fn copy(&mut self, direction: Direction, regions: &[Piece], event_index: usize) -> Result<()> {
        let (driver, Queues { download, upload, events }) = (self.gpu.enter()?, self.queues());
        let stream = if direction == Direction::Download { **download } else { **upload };
        // SAFETY: only the ring calls this, with regions that lie within their arrays and a free slot.
        unsafe {
            for &Piece { device, host, bytes } in regions {
                match direction {
                    Direction::Download => driver.copy_d2h(host, device, bytes, stream)?,
                    Direction::Upload => driver.copy_h2d(device, host, bytes, stream)?,
                }
            }
            driver.record_event(*events[event_index], stream)
        }
    }

    fn wait(&mut self, waiter: Waiter, event_index: usize) -> Result<()> {
        let (driver, queues) = (self.gpu.enter()?, self.queues());
        let event = *queues.events[event_index];
        // SAFETY: `self` owns the event and the download stream, and the caller's stream is live.
        unsafe {
            match waiter {
                Waiter::Host => driver.synchronize_event(event),
                Waiter::Downloads => driver.stream_wait_event(*queues.download, event),
                Waiter::Caller => driver.stream_wait_event(self.caller_stream, event),
            }
        }
    }

    fn drain(&mut self) {
        if let Some(queues) = &self.queues {
            // A wait fails only after a fatal device error, when no copy is still running.
            let _ = (queues.download.synchronize(), queues.upload.synchronize());
        }
    }
}
