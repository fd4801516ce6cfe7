//! One contiguous copy between the host and a GPU.

#![forbid(unsafe_code)]

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// An upload, from the host to the GPU.
    Up,
    /// A download, from the GPU to the host.
    Down,
}

/// A copy of `len` bytes between a host address and a device address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub direction: Direction,
    pub device: usize,
    pub host: usize,
    pub len: usize,
}

impl Transfer {
    #[inline]
    pub fn new(to: usize, from: usize, len: usize, direction: Direction) -> Self {
        let (device, host) = if direction == Direction::Up { (to, from) } else { (from, to) };
        Self { direction, device, host, len }
    }

    /// Returns the destination and the source, in that order.
    pub fn ends(&self) -> (usize, usize) {
        if self.direction == Direction::Up { (self.device, self.host) } else { (self.host, self.device) }
    }

    /// Returns whether `next` continues this transfer on both sides, so that one copy could do both.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        (self.host + self.len, self.device + self.len, self.direction) == (next.host, next.device, next.direction)
    }

    /// Returns the transfer of `len` bytes that starts `offset` bytes into this one.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { device: self.device + offset, host: self.host + offset, len, ..*self }
    }
}
