//! Streams, each run by a thread, and events.

use crate::codes::*;
use crate::graphs::Capture;
use crate::work::Work;
use crate::world::{self, Handle, Locked, Result, World, require, violation};
use std::collections::VecDeque;

const LEGACY: Handle = 1;
pub const PER_THREAD: Handle = 2;
const FIRST_HANDLE: Handle = 0x100;

/// A stream's id, and how much of its work has to be done.
type Point = (Handle, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Legacy,
    PerThread(libc::pthread_t),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: Handle,
    role: Role,
    queue: VecDeque<(Vec<Point>, Work)>,
    submitted: u64,
    done: u64,
    destroyed: bool,
    pub capture: Option<Capture>,
}

#[derive(Clone, Copy)]
pub struct Event {
    context: Handle,
    /// The id of that context, which a reset changes.
    context_id: u64,
    point: Option<Point>,
    /// The capture in which it was last recorded.
    captured: Option<Capture>,
}

impl World {
    /// The id behind a stream's handle.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let role = match handle {
            0 | LEGACY => Role::Legacy,
            // SAFETY: it has no preconditions.
            PER_THREAD => Role::PerThread(unsafe { libc::pthread_self() }),
            _ => return self.stream_handles.get(&handle).copied().ok_or(INVALID_HANDLE),
        };
        let context = self.current()?;
        let known = self.streams.iter().find(|(_, it)| it.role == role && it.context == context && !it.destroyed);
        Ok(known.map(|(&id, _)| id).unwrap_or_else(|| self.start_stream(context, role)))
    }

    fn start_stream(&mut self, context: Handle, role: Role) -> Handle {
        let id = self.new_handle();
        let stream =
            Stream { context, role, queue: VecDeque::new(), submitted: 0, done: 0, destroyed: false, capture: None };
        self.streams.insert(id, stream);
        std::thread::spawn(move || serve(id));
        id
    }

    pub fn create_stream(&mut self, context: Handle, flags: u32) -> Handle {
        let id = self.start_stream(context, if flags & 1 == 0 { Role::Blocking } else { Role::NonBlocking });
        let handle = (FIRST_HANDLE..).find(|handle| !self.stream_handles.contains_key(handle)).unwrap();
        self.stream_handles.insert(handle, id);
        handle
    }

    pub fn end_streams_of(&mut self, context: Handle) {
        self.streams.values_mut().filter(|stream| stream.context == context).for_each(|stream| stream.destroyed = true);
        self.stream_handles.retain(|_, id| !self.streams[id].destroyed);
    }

    /// Returns the points that new work on stream `id` waits for, because the legacy default stream synchronizes with
    /// blocking streams.
    fn predecessors(&self, id: Handle) -> Vec<Point> {
        let this = &self.streams[&id];
        let ordered = |other: &Stream| match (this.role, other.role) {
            (Role::NonBlocking, _) | (_, Role::NonBlocking) => false,
            (one, other) => (one == Role::Legacy) != (other == Role::Legacy),
        };
        let others = self.streams.iter().filter(|(_, other)| other.context == this.context && ordered(other));
        others.map(|(&id, other)| (id, other.submitted)).filter(|&point| !self.reached(point)).collect()
    }

    /// Whether this is a legacy stream that a blocking stream's capture makes unusable.
    pub fn is_shadowed(&self, id: Handle) -> bool {
        let this = &self.streams[&id];
        let shadows = |it: &Stream| it.context == this.context && it.role != Role::NonBlocking && it.capture.is_some();
        this.role == Role::Legacy && self.streams.values().any(shadows)
    }

    /// Checks that stream `id` can take work.
    fn check_usable(&mut self, id: Handle) -> Result {
        let context = self.streams[&id].context;
        self.check_healthy(context)?;
        if self.is_shadowed(id) {
            let _ = self.invalidate_captures(|stream, _| stream.context == context && stream.role != Role::NonBlocking);
            return Err(STREAM_CAPTURE_IMPLICIT);
        }
        Ok(())
    }

    fn reached(&self, (id, count): Point) -> bool {
        self.streams[&id].done >= count
    }

    fn end_of(&self, id: Handle) -> Point {
        (id, self.streams[&id].submitted)
    }

    fn push(&mut self, id: Handle, work: Work) {
        let after = self.predecessors(id);
        let stream = self.streams.get_mut(&id).unwrap();
        stream.queue.push_back((after, work));
        stream.submitted += 1;
        world::notify();
    }

    /// Returns the point that is reached once everything that stream `id` waits for now has run.
    fn mark(&mut self, id: Handle) -> Point {
        if !self.predecessors(id).is_empty() {
            self.push(id, Work::Nothing);
        }
        self.end_of(id)
    }

    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        let event = self.events.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        if self.contexts.get(&event.context).is_none_or(|context| !context.alive || context.id != event.context_id) {
            violation("an event was used after its context was destroyed");
        }
        Ok(event)
    }

    /// Returns the point that a query or a wait checks.
    fn event_point(&mut self, handle: Handle) -> Result<(Handle, Option<Point>)> {
        let Event { context, point, captured, .. } = *self.event(handle)?;
        require(captured.is_none_or(|capture| self.is_open(capture)), INVALID_VALUE)?;
        self.check_healthy(context)
            .and(self.forbid_under_capture())
            .and(require(captured.is_none(), CAPTURED_EVENT))?;
        Ok((context, point))
    }
}

/// Queues work on a stream, or adds it to the stream's capture.
pub fn submit(world: Locked, handle: Handle, work: Work) -> Result<Locked> {
    let mut world = world::wait_until(world, |world| world.draining == 0);
    let id = world.stream(handle)?;
    world.check_usable(id)?;
    match world.streams[&id].capture {
        Some(capture) => world.capture_work(capture, work)?,
        None => world.push(id, work),
    }
    Ok(world)
}

pub fn synchronize(world: Locked, handle: Handle) -> Result {
    wait_for_stream(world, handle).map(drop)
}

pub fn wait_for_stream(mut world: Locked, handle: Handle) -> Result<Locked> {
    let id = world.stream(handle)?;
    world.check_usable(id)?;
    world.invalidate_captures(|_, capturing| capturing == id)?;
    let (context, end) = (world.streams[&id].context, world.mark(id));
    let world = wait_for(world, context, &[end]);
    world.check_healthy(context).map(|()| world)
}

/// Waits for all the work of a context, or of all contexts, and holds up other threads' launches meanwhile. A context
/// that has faulted skips what is queued, but a kernel that is running still has to end.
pub fn drain(mut world: Locked, context: Option<Handle>) -> Locked {
    let streams = world.streams.iter().filter(|(_, it)| context.is_none_or(|outer| world.is_within(it.context, outer)));
    let ends: Vec<_> = streams.map(|(&id, _)| world.end_of(id)).collect();
    world.draining += 1;
    world = wait_for(world, 0, &ends);
    world.draining -= 1;
    world::notify();
    world
}

fn wait_for(world: Locked, context: Handle, points: &[Point]) -> Locked {
    let faulted = |world: &World| world.contexts.get(&context).is_some_and(|context| context.faulted);
    world::wait_until(world, |world| faulted(world) || points.iter().all(|&point| world.reached(point)))
}

fn serve(id: Handle) {
    loop {
        let ready = |world: &World| match world.streams[&id].queue.front() {
            Some((after, _)) => after.iter().all(|&point| world.reached(point)),
            None => world.streams[&id].destroyed,
        };
        let mut world = world::wait_until(world::lock(), ready);
        let Some((_, work)) = world.streams.get_mut(&id).unwrap().queue.pop_front() else { return };
        let healthy = world.check_healthy(world.streams[&id].context).is_ok();
        drop(world);
        if healthy {
            work.run();
        }
        drop(work);
        world::lock().streams.get_mut(&id).unwrap().done += 1;
        world::notify();
    }
}

driver_calls! {
    fn cuStreamCreate(world, handle: *mut Handle, flags: u32) {
        let context = world.current()?;
        *handle = world.create_stream(context, flags);
        Ok(())
    }

    fn cuStreamDestroy_v2(world, handle: Handle) {
        let id = world.stream_handles.remove(&handle).ok_or(INVALID_HANDLE)?;
        world.streams.get_mut(&id).unwrap().destroyed = true;
        world::notify();
        Ok(())
    }

    fn cuStreamSynchronize(world, handle: Handle) {
        world.forbid_under_capture()?;
        synchronize(world, handle)
    }

    fn cuStreamQuery(world, handle: Handle) {
        let id = world.stream(handle)?;
        world.check_usable(id).and(world.invalidate_captures(|_, capturing| capturing == id))?;
        world.forbid_under_capture()?;
        require(world.reached(world.end_of(id)), NOT_READY)
    }

    #[cfg(feature = "modern")]
    fn cuStreamGetId(world, handle: Handle, id: *mut usize) {
        *id = world.stream(handle)?;
        if world.is_shadowed(*id) {
            return world.check_usable(*id);
        }
        world.invalidate_captures(|_, capturing| capturing == *id)
    }

    fn cuStreamGetCtx(world, handle: Handle, context: *mut Handle) {
        world.stream(handle).map(|id| *context = world.streams[&id].context)
    }

    fn cuEventCreate(world, handle: *mut Handle, _flags: u32) {
        let context = world.current()?;
        let event = Event { context, context_id: world.context(context)?.id, point: None, captured: None };
        *handle = world.new_handle();
        world.events.insert(*handle, event);
        Ok(())
    }

    fn cuEventDestroy_v2(world, handle: Handle) {
        world.event(handle)?;
        world.events.remove(&handle);
        Ok(())
    }

    fn cuEventRecord(world, handle: Handle, stream: Handle) {
        let id = world.stream(stream)?;
        let context = world.event(handle)?.context;
        require(world.owner(context) == world.owner(world.streams[&id].context), INVALID_HANDLE)?;
        world.check_usable(id)?;
        let (point, captured) = (world.mark(id), world.streams[&id].capture);
        world.event(handle).map(|event| (event.point, event.captured) = (Some(point), captured))
    }

    fn cuStreamWaitEvent(world, stream: Handle, handle: Handle, _flags: u32) {
        let (id, Event { point, captured, .. }) = (world.stream(stream)?, *world.event(handle)?);
        world.check_usable(id)?;
        if let Some(capture) = captured {
            require(world.is_open(capture), INVALID_VALUE)?;
            world.streams.get_mut(&id).unwrap().capture.get_or_insert(capture);
            return Ok(());
        }
        world.invalidate_captures(|_, capturing| capturing == id && point.is_some())?;
        world.push(id, Work::Nothing);
        world.streams.get_mut(&id).unwrap().queue.back_mut().unwrap().0.extend(point);
        Ok(())
    }

    fn cuEventQuery(world, handle: Handle) {
        let (_, point) = world.event_point(handle)?;
        require(point.is_none_or(|point| world.reached(point)), NOT_READY)
    }

    fn cuEventSynchronize(world, handle: Handle) {
        let (context, point) = world.event_point(handle)?;
        wait_for(world, context, point.as_slice()).check_healthy(context)
    }
}
