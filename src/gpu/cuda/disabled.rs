//! Replaces the `cuda` module in a build without the `cuda` feature.
//!
//! `Stream` and `Slice` are uninhabited, so the code that handles them needs no `cfg`, and never runs.

use std::{convert::Infallible, marker::PhantomData};

use super::context::{Gpu, Queue};
use super::driver::{ContextId, Handle};
use crate::address::Address;
use crate::error::{Error, Result};

pub const TARGETS: &str = "";

pub fn open_device(_ordinal: usize) -> Result<(Stream, Queue)> {
    let reason = "it was built without the `cuda` feature; rebuild with it".into();
    Err(Error::Unavailable { backend: "CUDA", reason })
}

#[derive(Debug, Clone)]
pub enum Stream {}

pub struct SliceGuard<'a>(PhantomData<&'a ()>);

pub fn get_handle(stream: &Stream) -> Handle {
    match *stream {}
}

pub fn get_context_id(stream: &Stream) -> ContextId {
    match *stream {}
}

pub fn register_stream(_: &Gpu, _: &Stream) {}

pub fn take_deferred_error(stream: &Stream) -> Result<()> {
    match *stream {}
}

pub struct Slice<'a>(Infallible, PhantomData<&'a ()>);

impl Slice<'_> {
    pub fn stream(&self) -> &Stream {
        match self.0 {}
    }

    pub fn check_ordering(&self, _step_stream: &Stream, _is_capturing: bool) -> Result<()> {
        match self.0 {}
    }

    pub fn into_address(self, _stream: &Stream) -> (Address, SliceGuard<'_>) {
        match self.0 {}
    }
}
