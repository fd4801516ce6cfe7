//! Moves pageable memory and files through staging, so that the CPU works on one piece while the GPU copies another.

use super::copier::{Call, Route};
use super::crew::Ticket;
use super::origin::Origin;
use super::staging::Piece;
use crate::base::error::Result;
use crate::base::units::{KIB, MIB};
use crate::driver::copy::Move;
use crate::fence::{Deadline, Fence, State};
use crate::os::mapping::Mapping;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// A call with nothing under way waits this long for staging that other calls hold, which is time for the link to drain
/// it. Then it does without, so that a stuck stream holds up no other.
const PATIENCE: Duration = Duration::from_millis(5);
/// A wait for the GPU spins this long before it sleeps.
const SPIN: Duration = Duration::from_millis(1);

/// How a copy is cut up.
#[derive(Clone, Copy)]
pub struct Cut {
    /// The unit of the GPU's work, and of one thread's.
    pub piece: usize,
    pub part: usize,
    /// What the address of a piece's memory, and the room in it, have to be multiples of. It divides `piece`.
    pub alignment: usize,
    /// Whether it pays to wake the copier's threads.
    pub shared: bool,
}

/// A piece, and the bytes of the copy that it holds.
struct Load<'a> {
    /// First, so that the threads have left the piece before it is dropped.
    ticket: Option<Ticket>,
    piece: Piece<'a>,
    range: Range<usize>,
}

/// Hands out a copy's pieces in order.
struct Supply<'a> {
    call: &'a Call<'a>,
    rest: Range<usize>,
    cut: Cut,
    /// Since when nothing has moved.
    stalled: Option<Deadline>,
    waited: bool,
}

impl Call<'_> {
    /// Small pieces start the GPU early, and large ones spare it the 3 us that each costs.
    pub fn cut(&self, len: usize) -> Cut {
        let piece = 1 << (len / 8).clamp(128 * KIB, 4 * MIB).min(self.copier.staging.len / 8).ilog2();
        Cut { piece, part: (piece / 2).min(256 * KIB), alignment: 1, shared: len > MIB }
    }

    /// Uploads bytes `skip..skip + len` of `origin`.
    ///
    /// # Safety
    /// The origin is readable, and the GPU's range is the copy's.
    pub unsafe fn upload_staged(&self, copy: Move, origin: Origin, skip: usize, cut: Cut) -> Result<()> {
        let mut supply = Supply::new(self, skip + copy.len, cut);
        let (mut filling, mut flying) = (VecDeque::<Load>::new(), VecDeque::<Fence>::new());
        let upload = |base: usize, range: &Range<usize>| {
            let start = range.start.max(skip);
            Move {
                device: copy.device + start - skip,
                host: base + start - range.start,
                len: range.end - start,
                ..copy
            }
        };
        // SAFETY: passed on to the caller, and the memory at `to` outlasts the ticket.
        let fill = |to, range: &Range<usize>| unsafe {
            self.copier.crew.start(origin.at(range.start), to, range.len(), cut.part, cut.shared)
        };
        while !supply.rest.is_empty() || !filling.is_empty() {
            while let Some(mut load) = supply.next(filling.len() + flying.len()) {
                load.ticket = Some(fill(load.piece.base, &load.range));
                filling.push_back(load);
            }
            if let Some(mut load) = pop_done(&mut filling)? {
                // SAFETY: the piece is pinned, and is fenced from here.
                flying.extend(unsafe { self.queue_piece(upload(load.piece.base, &load.range), &mut load.piece) }?);
            } else if !supply.rest.is_empty() && flying.front().map_or(Ok(false), has_passed)? {
                flying.pop_front();
            } else if !help(&filling) {
                let Some(range) = supply.stall(filling.is_empty(), flying.is_empty()) else { continue };
                let (base, _spare) = match origin {
                    Origin::Memory { from, .. } => (from + range.start, None),
                    Origin::File { .. } => {
                        let spare = Mapping::dense(cut.piece, cut.alignment)?;
                        fill(spare.range().start, &range).finish()?;
                        (spare.range().start, Some(spare))
                    }
                };
                // SAFETY: the memory is pageable, and lasts for the call.
                unsafe { self.copy_unstaged(upload(base, &range)) }?;
                continue;
            }
            supply.stalled = None;
        }
        Ok(())
    }

    /// # Safety
    /// The host range is writable and the copy's.
    pub unsafe fn download_staged(&self, copy: Move, streaming: bool, cut: Cut) -> Result<()> {
        let mut supply = Supply::new(self, copy.len, cut);
        let (mut flying, mut draining) = (VecDeque::<Load>::new(), VecDeque::<Load>::new());
        let arrived = |load: &Load| load.piece.fence.as_ref().map_or(Ok(true), has_passed);
        while !supply.rest.is_empty() || !flying.is_empty() || !draining.is_empty() {
            while let Some(mut load) = supply.next(flying.len() + draining.len()) {
                let into_piece = Move { host: load.piece.base, ..copy.part(load.range.start, load.range.len()) };
                // SAFETY: the piece is pinned, and is fenced from here.
                unsafe { self.queue_piece(into_piece, &mut load.piece) }?;
                flying.push_back(load);
            }
            if flying.front().map_or(Ok(false), arrived)? {
                let mut load = flying.pop_front().expect("it has arrived");
                let (origin, to) = (Origin::Memory { from: load.piece.base, streaming }, copy.host + load.range.start);
                // SAFETY: the load keeps the piece until its ticket is dropped, and the caller vouches for the rest.
                load.ticket =
                    Some(unsafe { self.copier.crew.start(origin, to, load.range.len(), cut.part, cut.shared) });
                load.piece.fence = None;
                draining.push_back(load);
            } else if pop_done(&mut draining)?.is_none() && !help(&draining) {
                if let Some(range) = supply.stall(draining.is_empty(), flying.is_empty()) {
                    // SAFETY: passed on to the caller.
                    unsafe { self.copy_unstaged(copy.part(range.start, range.len())) }?;
                }
                continue;
            }
            supply.stalled = None;
        }
        Ok(())
    }

    /// Leaves a piece to the driver. It may start in a part that the program has pinned and the survey has not seen,
    /// which the driver copies only on its own, and later.
    ///
    /// # Safety
    /// The host range is the copy's until this returns.
    unsafe fn copy_unstaged(&self, mut rest: Move) -> Result<()> {
        while rest.len > 0 {
            let pinned = self.queue.locate(rest.host)?.map(|known| known.range.end - rest.host);
            let len = pinned.unwrap_or(rest.len).min(rest.len);
            // SAFETY: passed on to the caller, since a copy that outlasts its call is waited for.
            unsafe { self.copy_pageable(rest.part(0, len)) }?;
            pinned.map_or(Ok(()), |_| self.queue.synchronize())?;
            rest = rest.part(len, rest.len - len);
        }
        Ok(())
    }

    /// # Safety
    /// The copy's host range lies in `piece`.
    unsafe fn queue_piece(&self, copy: Move, piece: &mut Piece) -> Result<Option<Fence>> {
        // SAFETY: the fence keeps the piece for the copy.
        unsafe { self.queue.stream.copy(copy) }?;
        self.copier.count(Route::Staged, copy.len);
        piece.keep_for(self.queue.stream).map(|()| piece.fence.clone())
    }
}

impl<'a> Supply<'a> {
    fn new(call: &'a Call<'a>, len: usize, cut: Cut) -> Self {
        Self { call, rest: 0..len, cut, stalled: None, waited: false }
    }

    /// The next piece, for a call that has `held`. One call takes half of the staging at most.
    fn next(&mut self, held: usize) -> Option<Load<'a>> {
        let staging = &self.call.copier.staging;
        if self.rest.is_empty() || (held + 1) * self.cut.piece > staging.len / 2 {
            return None;
        }
        let piece = staging.take(self.rest.len().min(self.cut.piece), self.cut.alignment)?;
        self.stalled = None;
        Some(Load { ticket: None, piece, range: self.advance() })
    }

    fn advance(&mut self) -> Range<usize> {
        let start = self.rest.start;
        self.rest.start = self.rest.end.min(start + self.cut.piece);
        start..self.rest.start
    }

    /// Lets a moment pass. Gives the next bytes instead, if they are to go without staging.
    fn stall(&mut self, cpu_idle: bool, gpu_idle: bool) -> Option<Range<usize>> {
        let stalled = *self.stalled.get_or_insert_with(|| Deadline::after(Duration::MAX));
        if cpu_idle && gpu_idle {
            self.call.copier.count_wait(!std::mem::replace(&mut self.waited, true));
            if stalled.waited() >= PATIENCE || self.rest.end <= MIB {
                return Some(self.advance());
            }
        }
        match stalled.nap().filter(|_| stalled.waited() >= SPIN) {
            Some(nap) => std::thread::sleep(nap),
            None => std::thread::yield_now(),
        }
        None
    }
}

fn pop_done<'a>(loads: &mut VecDeque<Load<'a>>) -> Result<Option<Load<'a>>> {
    let done = loads.front().and_then(|load| load.ticket.as_ref()).map_or(Ok(false), Ticket::is_done)?;
    Ok(if done { loads.pop_front() } else { None })
}

/// Does one part of the oldest job that has any left.
fn help(loads: &VecDeque<Load>) -> bool {
    loads.iter().filter_map(|load| load.ticket.as_ref()).any(Ticket::help)
}

fn has_passed(fence: &Fence) -> Result<bool> {
    fence.poll();
    fence.failure().map_or_else(|| Ok(fence.state() == State::Done), Err)
}
