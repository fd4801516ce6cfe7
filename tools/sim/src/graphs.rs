//! Stream capture, graphs and their user objects.

use crate::codes::*;
use crate::streams::{Stream, submit};
use crate::work::{HostFunction, Work, call_back};
use crate::world::{Handle, Result, World, require};
use std::cell::Cell;
use std::sync::Arc;

const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;

thread_local! {
    static MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

#[derive(Clone, Copy)]
pub struct Capture {
    graph: Handle,
    mode: i32,
    thread: libc::pthread_t,
    invalidated: bool,
}

/// A graph, an executable graph and a launch are each a copy, and so each keeps the user objects alive.
#[derive(Clone, Default)]
pub struct Graph {
    pub work: Vec<Work>,
    objects: Vec<Arc<UserObject>>,
}

pub struct UserObject(HostFunction, usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self(destroy, argument) = *self;
        // SAFETY: the program gave this function for this purpose. The real driver also calls it from its own thread.
        std::thread::spawn(move || unsafe { call_back(destroy, argument) });
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

impl World {
    /// Invalidates the captures of the streams that are `hit`, and fails if there was one.
    pub fn invalidate_captures(&mut self, hit: impl Fn(&Stream, Handle) -> bool) -> Result {
        let streams = self.streams.iter_mut().filter(|(id, stream)| stream.capture.is_some() && hit(stream, **id));
        let invalidated =
            streams.filter_map(|(_, stream)| stream.capture.as_mut()).map(|capture| capture.invalidated = true).count();
        require(invalidated == 0, STREAM_CAPTURE_UNSUPPORTED)
    }

    /// Invalidates the captures that forbid this thread an unsafe call, such as an allocation. Relaxed mode allows all.
    pub fn forbid_under_capture(&mut self) -> Result {
        let forbids = |capture: Capture| match MODE.get() {
            RELAXED => false,
            mode => {
                (mode == GLOBAL && capture.mode == GLOBAL)
                    || (capture.thread == this_thread() && capture.mode != RELAXED)
            }
        };
        self.invalidate_captures(|stream, _| stream.capture.is_some_and(forbids))
    }

    pub fn is_open(&self, capture: Capture) -> bool {
        self.streams.values().any(|stream| stream.capture.is_some_and(|open| open.graph == capture.graph))
    }

    pub fn capture_work(&mut self, capture: Capture, work: Work) -> Result {
        require(!capture.invalidated, STREAM_CAPTURE_INVALIDATED)?;
        self.graph(capture.graph).map(|graph| graph.work.push(work))
    }

    fn graph(&mut self, handle: Handle) -> Result<&mut Graph> {
        self.graphs.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    /// Returns a stream's `CUstreamCaptureStatus`, and the graph that it is building. Handles are never reused, so the
    /// graph's also serves as the capture's id.
    fn capture_status(&mut self, stream: Handle) -> Result<(i32, Handle)> {
        let id = self.stream(stream)?;
        require(!self.is_shadowed(id), STREAM_CAPTURE_IMPLICIT)?;
        Ok(self.streams[&id]
            .capture
            .map_or((0, 0), |capture| if capture.invalidated { (2, 0) } else { (1, capture.graph) }))
    }
}

driver_calls! {
    fn cuThreadExchangeStreamCaptureMode(_world, mode: *mut i32) {
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2(world, stream: Handle, mode: i32) {
        require(stream > 1, STREAM_CAPTURE_UNSUPPORTED)?;
        let id = world.stream(stream)?;
        require(world.streams[&id].capture.is_none(), ILLEGAL_STATE)?;
        let capture = Capture { graph: world.add_graph(Graph::default()), mode, thread: this_thread(), invalidated: false };
        world.streams.get_mut(&id).unwrap().capture = Some(capture);
        Ok(())
    }

    fn cuStreamEndCapture(world, stream: Handle, graph: *mut Handle) {
        let id = world.stream(stream)?;
        let capture = world.streams.get_mut(&id).unwrap().capture.take().ok_or(ILLEGAL_STATE)?;
        world.streams.values_mut().for_each(|joined| _ = joined.capture.take_if(|it| it.graph == capture.graph));
        *graph = if capture.invalidated { 0 } else { capture.graph };
        if capture.invalidated {
            world.graphs.remove(&capture.graph);
        }
        require(!capture.invalidated, STREAM_CAPTURE_INVALIDATED)
    }

    fn cuStreamIsCapturing(world, stream: Handle, status: *mut i32) {
        world.capture_status(stream).map(|found| *status = found.0)
    }

    fn cuStreamGetCaptureInfo_v2(
        world, stream: Handle, status: *mut i32, id: *mut usize, graph: *mut Handle, _nodes: usize, _count: usize
    ) {
        let found = world.capture_status(stream)?;
        *status = found.0;
        [id, graph].into_iter().filter(|out| !out.is_null()).for_each(|out| *out = found.1);
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(world, executable: *mut Handle, graph: Handle, _flags: u64) {
        let copy = world.graph(graph)?.clone();
        *executable = world.add_graph(copy);
        Ok(())
    }

    fn cuGraphLaunch(world, executable: Handle, stream: Handle) {
        let copy = world.graph(executable)?.clone();
        submit(world, stream, Work::Graph(copy)).map(drop)
    }

    fn cuGraphDestroy(world, graph: Handle) {
        world.graphs.remove(&graph).map(drop).ok_or(INVALID_VALUE)
    }

    fn cuGraphExecDestroy(world, executable: Handle) {
        world.graphs.remove(&executable).map(drop).ok_or(INVALID_VALUE)
    }

    fn cuUserObjectCreate(_world, object: *mut *const UserObject, argument: usize, destroy: HostFunction, count: u32, flags: u32) {
        require(count == 1 && flags == 1, INVALID_VALUE)?;
        *object = Arc::into_raw(Arc::new(UserObject(destroy, argument)));
        Ok(())
    }

    fn cuUserObjectRelease(_world, object: *const UserObject, count: u32) {
        require(count == 1, INVALID_VALUE).map(|()| Arc::decrement_strong_count(object))
    }

    // Only the form that moves the caller's reference is simulated.
    fn cuGraphRetainUserObject(world, graph: Handle, object: *const UserObject, count: u32, flags: u32) {
        require(count == 1 && flags == 1, INVALID_VALUE)?;
        world.graph(graph).map(|graph| graph.objects.push(Arc::from_raw(object)))
    }
}
