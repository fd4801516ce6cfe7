//! What is known about a use by the GPU.

/// Ordered from best to worst, so the state of several uses is their maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// The GPU has finished, and the memory may be reused.
    Done,
    /// The stream had not reached the event at the last poll.
    Busy,
    /// A graph may still be launched, or a layout may still make copies.
    InGraph,
    /// The use was lost, or its event cannot be queried. The memory is quarantined.
    Unknown,
}
