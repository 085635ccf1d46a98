//! The math and communication libraries, where they must remember or answer something.

mod cublas;
mod cudnn_convolution;
mod cudnn_graph;
pub mod cudnn_plans;
mod cudnn_rnn;
mod cusparse;
mod nccl;
pub mod nccl_buffers;

use std::any::Any;
use std::collections::HashMap;

use crate::abi::Handle;
use crate::process::process;
use crate::status::{INVALID_VALUE, Result, Status};

/// What is known about each handle and descriptor, in a type of its library's choosing.
#[derive(Default)]
pub struct Objects(HashMap<Handle, Box<dyn Any + Send>>);

pub fn store(handle: Handle, object: impl Any + Send) -> Status {
    process().objects.lock().0.insert(handle, Box::new(object));
    Ok(())
}

pub fn change<T: Any, R>(handle: Handle, change: impl FnOnce(&mut T) -> R) -> Result<R> {
    let mut objects = process().objects.lock();
    objects.0.get_mut(&handle).and_then(|object| object.downcast_mut()).map(change).ok_or(INVALID_VALUE)
}

pub fn load<T: Any + Clone>(handle: Handle) -> Result<T> {
    change(handle, |object: &mut T| object.clone())
}

pub fn forget(handle: Handle) -> Status {
    process().objects.lock().0.remove(&handle);
    Ok(())
}
