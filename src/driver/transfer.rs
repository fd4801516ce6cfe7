//! One copy between the host and a GPU, contiguous or strided.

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

/// A copy of evenly spaced rows of one length. With several rows, neither pitch is below that length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StridedTransfer {
    /// The first row.
    pub row: Transfer,
    pub rows: usize,
    pub device_pitch: usize,
    pub host_pitch: usize,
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

impl StridedTransfer {
    /// Returns the number of bytes that it copies.
    pub fn bytes(&self) -> usize {
        self.rows * self.row.len
    }

    /// Returns the distance from its first byte to just after its last, in host memory.
    pub fn host_extent(&self) -> usize {
        (self.rows - 1) * self.host_pitch + self.row.len
    }

    /// Like [`Self::host_extent`], in GPU memory.
    pub fn device_extent(&self) -> usize {
        (self.rows - 1) * self.device_pitch + self.row.len
    }

    pub fn row(&self, index: usize) -> Transfer {
        let (device, host) = (self.row.device + index * self.device_pitch, self.row.host + index * self.host_pitch);
        Transfer { device, host, ..self.row }
    }

    /// Returns the transfer of `rows` rows, from the one at `first` on.
    pub fn part(&self, first: usize, rows: usize) -> Self {
        Self { row: self.row(first), rows, ..*self }
    }

    /// Returns the same copy as one range, if there is no gap between its rows at either end.
    pub fn contiguous(&self) -> Option<Transfer> {
        let is_dense = self.rows == 1 || (self.host_pitch == self.row.len && self.device_pitch == self.row.len);
        is_dense.then(|| Transfer { len: self.bytes(), ..self.row })
    }
}

impl From<Transfer> for StridedTransfer {
    fn from(row: Transfer) -> Self {
        Self { row, rows: 1, device_pitch: row.len, host_pitch: row.len }
    }
}
